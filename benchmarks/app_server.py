"""`python -m benchmarks.app_server PORT MODULE:FACTORY KEYWORDS_JSON`: serve an app with one uvicorn worker."""

import gc
import json
import logging
import pkgutil
import sys

import uvicorn


def main(port, factory_name, keywords_json):
    logging.disable(logging.WARNING)
    app = pkgutil.resolve_name(factory_name)(**json.loads(keywords_json))
    gc.freeze()
    uvicorn.run(
        app,
        host="127.0.0.1",
        port=int(port),
        loop="uvloop",
        http="httptools",
        access_log=False,
        timeout_keep_alive=120,  # Pooled connections must stay open while another candidate is measured.
        timeout_graceful_shutdown=1,
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
