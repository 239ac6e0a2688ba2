from support.s3 import s3, server  # noqa: F401 - Imported here, so that this folder's tests share one server.
