import functools
import http.server
import sys
import threading

from support.command import diloco


def test_a_file_that_a_mirror_lacks_is_absent(tmp_path):
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as mirror:
        threading.Thread(target=mirror.serve_forever).start()
        program = "from diloco_cli.data import hub; print(hub.fetch('someone/model', 'index.json'))"
        settings = {"HF_ENDPOINT": f"http://127.0.0.1:{mirror.server_port}", "HF_HUB_OFFLINE": "0"}
        result = diloco("-c", program, program=sys.executable, **settings)
        mirror.shutdown()
    assert result.stdout == "None\n", result.stderr
