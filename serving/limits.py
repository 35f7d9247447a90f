"""Every limit on user input."""

# Above a 200-megapixel phone image.
MAX_PIXELS = 260_000_000
# Above any panorama. Resizing allocates about 40 bytes per pixel of a side, regardless of area.
MAX_SIDE = 500_000
MAX_FILE_BYTES = 1024**3
# Twice the largest pickle of the CASIA study. Loading one takes about its size in memory.
MAX_PICKLE_BYTES = 4 * 1024**3
# The decompressed size of one ICC profile or XMP packet in a PNG. A larger one is ignored.
# It also limits an XMP sidecar.
MAX_METADATA_BYTES = 16 * 1024**2

# The memory budget of all concurrent decodes in a process is the smaller of these two.
MAX_DECODE_BYTES_PER_CPU = 256 * 1024**2
MAX_DECODE_MEMORY_FRACTION = 0.25  # of the container's limit, or else of physical memory

# The server. Options of `facecli serve` override the first four.
MAX_BODY_MIB = 64
MAX_UPLOAD_MEGAPIXELS = 65  # admits a 64-megapixel image
MAX_QUEUED_IMAGES = 256
CLIENT_TIMEOUT_SECONDS = 10.0
# Each time this many bytes arrive, the upload's deadline is extended by one second.
MIN_UPLOAD_BYTES_PER_SECOND = 16 * 1024
# The total size of buffered request bodies, as a multiple of the maximum body size.
MAX_BUFFERED_BODIES = 8
MAX_IMAGES_PER_REQUEST = 64
MAX_HEADER_BYTES = 64 * 1024
# Parsed JSON takes many times its size in memory. Binary tensors do not count toward this.
MAX_JSON_BYTES = 16 * 1024**2
SHUTDOWN_TIMEOUT_SECONDS = 25  # below Kubernetes' default grace period of 30 s

# Archives. JPEG files barely compress, and sparse uncompressed drawings compress about 50:1.
MAX_ARCHIVE_FILES = 2_000_000
MAX_ARCHIVE_EXPANSION = 200
ARCHIVE_ALLOWANCE_BYTES = 256 * 1024**2  # extracted size allowed regardless of the archive's size

# Downloads. One image from a URL list may be as large as a 200-megapixel JPEG.
MAX_DATASET_BYTES = 2 * 1024**3
MAX_URL_IMAGE_BYTES = 128 * 1024**2
DOWNLOAD_TIMEOUT_SECONDS = 20.0
# Each time this many bytes arrive, the download's deadline is extended by one second.
MIN_DOWNLOAD_BYTES_PER_SECOND = 4 * 1024
