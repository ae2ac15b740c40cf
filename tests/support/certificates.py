"""A certificate for 127.0.0.1 and the authority that signed it."""

import subprocess
from typing import NamedTuple


class Certificates(NamedTuple):
    ca: str
    cert: str
    key: str


def make_certificates(directory):
    def issue_certificate(name, *options):
        command = "openssl req -x509 -newkey rsa:2048 -nodes -days 2"
        files = f"-subj /CN={name} -keyout {name}.key -out {name}.pem"
        subprocess.run([*command.split(), *files.split(), *options], cwd=directory, check=True, capture_output=True)

    issue_certificate("ca", "-addext", "keyUsage=keyCertSign")
    leaf_options = "-addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE"
    issue_certificate("server", "-CA", "ca.pem", "-CAkey", "ca.key", *leaf_options.split())
    return Certificates(*(str(directory / name) for name in ("ca.pem", "server.pem", "server.key")))
