"""The request context, body reader, response pipeline and subrequests that ASGI components share."""
