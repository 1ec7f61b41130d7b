"""A `credential_process` whose keys the S3 server really refuses after some seconds.

The server's token service grants no less than 15 minutes. This takes keys that it has granted, and signs their token
anew with an earlier expiry. It is started often, and so imports little.
"""

import base64
import hmac
import json
import sys
import time
from pathlib import Path

SIGNING_KEY = bytes(32)


def _encoded(content):
    return base64.urlsafe_b64encode(content).rstrip(b"=").decode()


def shortened(keys, seconds):
    expiry = int(time.time()) + seconds
    header, claims, _ = keys["SessionToken"].split(".")
    claims = json.loads(base64.urlsafe_b64decode(f"{claims}==")) | {"exp": expiry}
    signed = f"{header}.{_encoded(json.dumps(claims).encode())}"
    token = f"{signed}.{_encoded(hmac.digest(SIGNING_KEY, signed.encode(), 'sha256'))}"
    expiration = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(expiry))
    return keys | {"Version": 1, "SessionToken": token, "Expiration": expiration}


if __name__ == "__main__":
    print(json.dumps(shortened(json.loads(Path(sys.argv[1]).read_text()), int(sys.argv[2]))))
