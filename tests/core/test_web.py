"""URLs work on servers of every kind, and keep their secrets. The server is our own, on loopback."""

import base64
import gzip
import io
import json
import threading
import traceback
import zipfile
from collections import Counter
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pandas as pd
import pytest

from fastbunch import DataError
from fastbunch.cli import main
from fastbunch.core.data.store import Store, pack, write_store
from fastbunch.core.io import remote
from fastbunch.text import TextItemList, read_text

pytestmark = pytest.mark.workers

ROWS = [f"The tram number {number} waits." for number in range(5)]
PASSWORD = "Basic " + base64.b64encode(b"ann:swordfish").decode()


class Handler(SimpleHTTPRequestHandler):
    """Serves the current folder, never in ranges. The server's `manner` makes it worse."""

    def log_message(self, *_):
        pass

    def send_head(self):
        manner = self.server.manner
        is_signed = self.command == "GET" and "Signature=a%2Fb" in self.path
        refusals = {"signed": not is_signed, "locked": self.headers.get("Authorization") != PASSWORD}
        if refusals.get(manner) or isinstance(manner, int):
            return self.send_error(manner if isinstance(manner, int) else 403)
        self.server.requests[self.command, self.path] += 1
        path = Path(self.translate_path(self.path))
        if manner not in ("no length", "gzip") or not path.is_file():
            return super().send_head()
        self.send_response(200)
        if manner == "gzip":
            self.send_header("Content-Encoding", "gzip")
        self.end_headers()
        return io.BytesIO(gzip.compress(path.read_bytes()) if manner == "gzip" else path.read_bytes())


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(remote, "_PAUSES", (0,))
    Path("d").mkdir()
    pd.DataFrame({"id": range(5), "text": ROWS}).to_csv("d/a.csv", index=False)
    pd.DataFrame({"text": ROWS}).to_parquet("a.parquet")
    with zipfile.ZipFile("a.zip", "w") as archive:
        archive.writestr("a.txt", "\n\n".join(ROWS))
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.manner, server.requests, server.url = "plain", Counter(), f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.02}, daemon=True).start()
        yield server
        server.shutdown()


def texts(source):
    return list(read_text(source, n_workers=0).texts())


def all_bytes(*folders):
    return b"".join(path.read_bytes() for folder in folders for path in Path(folder).rglob("*") if path.is_file())


@pytest.mark.parametrize("manner", ["plain", "signed", "no length", "gzip"])
@pytest.mark.parametrize("name", ["d/a.csv", "a.parquet", "a.zip"])
def test_a_link_with_a_query_is_read_by_its_format(server, manner, name):
    server.manner = manner
    assert texts(f"{server.url}/{name}?download=true&Signature=a%2Fb") == ROWS


def test_a_list_of_links_and_a_folder(server):
    assert texts([f"{server.url}/{name}?download=true" for name in ("d/a.csv", "a.parquet")]) == ROWS * 2
    assert texts(f"{server.url}/d") == texts(f"{server.url}/d/") == ROWS


def test_a_file_is_fetched_once(server):
    assert texts(f"{server.url}/a.zip") == texts(f"{server.url}/a.zip") == ROWS
    assert server.requests["GET", "/a.zip"] == 1


def test_a_prepared_set_opens_from_the_web_and_names_no_folder_of_its_maker(server, tmp_path):
    assert main(["prepare", "text", "d", "--out", "set"]) == 0
    items = read_text(f"{server.url}/set", n_workers=0)
    assert list(items.texts()) == ROWS and items[0].source == "d/a.csv#2"
    assert str(tmp_path).encode() not in all_bytes("set")


@pytest.mark.parametrize("status", [403, 503])
def test_a_refusal_fails_the_read_with_its_status(server, status):
    server.manner = status
    with pytest.raises(OSError, match=f"a.csv: the server answers with status {status}") as caught:
        texts([Path("d/a.csv"), server.url.replace("//", "//ann:" + "sword" + "fish@") + "/d/a.csv"])
    assert "swordfish" not in "".join(traceback.format_exception(caught.value))


def test_a_missing_file_is_the_datas_fault(server):
    with pytest.raises(DataError, match="gone.csv: no such file"):
        texts(f"{server.url}/gone.csv")


@pytest.mark.parametrize(("manner", "secret"), [("locked", "swordfish"), ("signed", "Signature")])
def test_no_secret_is_stored_or_printed(server, cache, capsys, manner, secret):
    server.manner = manner
    link = f"{server.url}/d/a.csv?Signature=a%2Fb" if manner == "signed" else f"{server.url}/d/a.csv"
    link = link.replace("//", "//ann:swordfish@") if manner == "locked" else link
    read_text(link, n_workers=0).save("out/items.npz")
    assert main(["prepare", "text", link, "--out", "out/set"]) == main(["check", "text", link]) == main(["cache"]) == 0
    assert secret.encode() not in all_bytes("out", cache) and secret not in "".join(capsys.readouterr())


def test_the_secrets_in_an_earlier_file_go_when_it_is_saved_again(tmp_path):
    link = "https://ann:swordfish@127.0.0.1/a.txt?Signature=abc"
    record = {**Store(read_text(ROWS)._store.columns, {}).record(0), "source": f"{link}#3"}
    report = {"skipped": [{"source": link, "reason": "is empty"}], "repaired": []}
    write_store(tmp_path / "old.npz", [pack([record])], lambda: {"kind": "text", "report": report})
    TextItemList.load(tmp_path / "old.npz").save(tmp_path / "new.npz")
    again = TextItemList.load(tmp_path / "new.npz")
    assert again[0].source == "https://127.0.0.1/a.txt#3"
    assert json.dumps(again.report.to_dict()).count('https://127.0.0.1/a.txt"') == 1
