"""A real S3 server on loopback, which can be told to fail. Import the `s3` fixture into a test module."""

import logging
import os
import re
import threading
import time

import pytest

KEY, SECRET = "AKIDGRADMILLTESTS", "not/a+real-secret"
STATUSES = {"InternalError": "500 Internal Server Error", "SlowDown": "503 Slow Down", "AccessDenied": "403 Forbidden"}


class S3:
    def __init__(self):
        from moto.server import DomainDispatcherApplication, create_backend_app
        from pyarrow.fs import S3FileSystem
        from werkzeug.serving import make_server

        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        self._moto = DomainDispatcherApplication(create_backend_app)
        self._fault = None
        self._counting = threading.Lock()
        self.failed = 0  # the requests failed so far
        self.copy_seconds = self.copies = 0  # how long a copy takes, and how many were asked for
        self.server = make_server("127.0.0.1", 0, self._serve, threaded=True)
        threading.Thread(target=self.server.serve_forever, args=(0.05,), daemon=True).start()
        self.endpoint = f"127.0.0.1:{self.server.port}"
        self.bucket = f"bucket-{self.server.port}"
        # What a process needs for `plain` URIs.
        self.environment = {
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_ENDPOINT_URL": f"http://{self.endpoint}",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        self.filesystem = S3FileSystem(
            access_key=KEY,
            secret_key=SECRET,
            region="us-east-1",
            scheme="http",
            endpoint_override=self.endpoint,
            allow_bucket_creation=True,
        )
        self.filesystem.create_dir(self.bucket)

    def uri(self, name):
        """With the credentials and the endpoint in it."""
        options = f"endpoint_override={self.endpoint}&scheme=http&region=us-east-1"
        return f"s3://{KEY}:{SECRET}@{self.bucket}/{name}?{options}"

    def plain(self, name):
        return f"s3://{self.bucket}/{name}"

    def fail(self, method, pattern, times, code="OperationAborted", skip=0):
        """Fails `times` requests whose path and query match, after letting `skip` through.

        The client itself retries `InternalError` and `SlowDown` a few times, and no other code.
        """
        self._fault = {"method": method, "pattern": pattern, "times": times, "code": code, "skip": skip}

    def heal(self):
        self._fault = None

    def _serve(self, request, respond):
        if "HTTP_X_AMZ_COPY_SOURCE" in request:
            self.copies += 1
            time.sleep(self.copy_seconds)
        if (code := self._due_fault(request)) is None:
            return self._moto(request, respond)
        request["wsgi.input"].read(int(request.get("CONTENT_LENGTH") or 0))
        respond(STATUSES.get(code, "409 Conflict"), [("Content-Type", "application/xml")])
        return [f"<Error><Code>{code}</Code><Message>failed on purpose</Message></Error>".encode()]

    def _due_fault(self, request):
        fault, target = self._fault, f"{request['PATH_INFO']}?{request['QUERY_STRING']}"
        if not fault or request["REQUEST_METHOD"] != fault["method"] or not re.search(fault["pattern"], target):
            return None
        with self._counting:
            fault["skip"] -= 1
            if not -fault["times"] <= fault["skip"] < 0:
                return None
            self.failed += 1
        return fault["code"]


@pytest.fixture(scope="module")
def s3():
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    server = S3()
    yield server
    server.server.shutdown()
