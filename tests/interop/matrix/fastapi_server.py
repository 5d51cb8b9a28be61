"""A FastAPI app whose routes `fastapi-mcp` exposes as tools. It needs `mcp` 1.x. Usage: fastapi_server.py PORT"""

import sys

import uvicorn
from fastapi import FastAPI
from fastapi_mcp import FastApiMCP

app = FastAPI()


@app.get("/notes/{title}", operation_id="read_note")
def read_note(title: str) -> str:
    return f"Read {title}"


@app.delete("/notes/{title}", operation_id="delete_note")
def delete_note(title: str) -> str:
    return f"Deleted {title}"


@app.delete("/notes", operation_id="delete_all_notes")
def delete_all_notes() -> str:
    return "Deleted all notes"


FastApiMCP(app).mount_http()
uvicorn.run(app, host="127.0.0.1", port=int(sys.argv[1]))
