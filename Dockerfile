# `facecli serve` on an NVIDIA GPU. docs/server.md describes how to run it.
# This image has not been built or run.
FROM python:3.14-slim

# CUDA and cuDNN come as wheels, and the host supplies the driver.
# EXTRAS: cuda12-serve for a CUDA 12 driver; append `,registry` to serve a models:/ URI.
ARG EXTRAS=cuda13
RUN --mount=type=bind,target=/source \
    pip install --no-cache-dir --constraint /source/constraints.txt "/source[${EXTRAS}]" \
    && useradd --create-home --uid 10001 facecli

ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 10001
WORKDIR /home/facecli
EXPOSE 8000
HEALTHCHECK --start-period=2m CMD ["python", "-c", \
    "import http.client as h; c = h.HTTPConnection('127.0.0.1', 8000); c.request('GET', '/healthz'); assert c.getresponse().status == 200"]

# The server exits with an error if CUDA is unavailable or FACECLI_API_KEY is unset.
ENTRYPOINT ["facecli", "serve", "--host", "0.0.0.0", "--port", "8000", "--device", "cuda"]
CMD ["--model", "/models/model.onnx", "--watch"]
