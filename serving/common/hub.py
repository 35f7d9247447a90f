"""Downloads from the Hugging Face Hub."""

from pathlib import Path

from serving.errors import UserError

# Users of a hub proxy set a timeout of years. httpcore2 2.19 passes it to epoll, which overflows.
_MAX_TIMEOUT_SECONDS = 24 * 3600


def download_hub_file(repository: str, filename: str, revision: str | None, hint: str) -> Path:
    """Return the cached file. A cached file at a commit `revision` needs no network access.

    `hint` completes the error message, and says how to use a local copy instead.
    """
    from huggingface_hub import constants, hf_hub_download

    # The client prefers this setting to its `etag_timeout` argument.
    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, _MAX_TIMEOUT_SECONDS)
    try:
        return Path(hf_hub_download(repository, filename, revision=revision))
    except Exception as error:  # The hub client and its HTTP library share no narrower base class.
        raise UserError(
            f"failed to download {filename} from https://huggingface.co/{repository} "
            f"({type(error).__name__}): {hint}"
        ) from error
