from .buckets import bucket, s3_server, store  # noqa: F401
from .toy import toy_job  # noqa: F401
