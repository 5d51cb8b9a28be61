from tests.support.asgi import RecordingApp


def create_counting_app():
    """Return an app whose results contain the request count, so that a test can detect a cached response."""
    app = RecordingApp(lambda call: {"call": len(app.calls), **app.hints})
    app.hints = {"resultType": "complete", "ttlMs": 60_000, "cacheScope": "public"}
    return app
