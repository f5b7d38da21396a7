"""What obstore is told. It reads the environment itself; this adds the usual settings it lacks."""

import configparser
import os
from collections.abc import Mapping
from datetime import timedelta
from typing import Any

from ..errors import CheckpointError
from .transport import Patience
from .urls import Url

_OUR_OPTIONS = ("timeout", "retries", "headers", "client_options", "config")
_S3_CREDENTIALS = {"access_key_id", "skip_signature", "credential_provider"}
_S3_VARIABLES = ("AWS_ACCESS_KEY_ID", "AWS_SKIP_SIGNATURE", "AWS_WEB_IDENTITY_TOKEN_FILE")
_S3_PROFILE = {
    "aws_access_key_id": "access_key_id",
    "aws_secret_access_key": "secret_access_key",
    "aws_session_token": "session_token",
}
_AZURE_FIELDS = {
    "AccountName": "account_name",
    "AccountKey": "account_key",
    "SharedAccessSignature": "sas_key",
    "BlobEndpoint": "endpoint",
}


def store_arguments(url: Url, options: Mapping[str, Any]) -> dict[str, Any]:
    if url.userinfo or (url.query and url.scheme != "az"):
        raise ValueError(
            f"{url} was given with a user, a password or a query; pass credentials in "
            "storage_options or the environment, or give a signed https:// URL"
        )
    given = {key: value for key, value in options.items() if key not in _OUR_OPTIONS}
    given |= options.get("config", {})
    keys = {key.lower().removeprefix("aws_") for key in given}
    if url.scheme == "s3":
        usual = _aws_profile(keys)
    elif url.scheme == "gs":
        usual = {} if given else _google_emulator()
    else:
        usual = {"sas_key": url.query} if url.query else {} if given else _azure_connection()
    timeout = timedelta(seconds=Patience.of(options).timeout)
    client = {
        "allow_http": True,  # has an effect only where the user names an http:// endpoint
        "connect_timeout": timeout,
        "read_timeout": timeout,
        "timeout": timedelta(days=1),  # a slow transfer is no fault while bytes keep coming
        **({"default_headers": dict(options["headers"])} if options.get("headers") else {}),
        **options.get("client_options", {}),
    }
    # Reads are retried by us, so that they resume, and stop when the load does.
    return {"retry_config": {"max_retries": 0}, **usual, **given, "client_options": client}


def _aws_profile(given: set[str]) -> dict[str, str]:
    """The keys and region of AWS_PROFILE, where nothing else gives them."""
    if given & _S3_CREDENTIALS or any(map(os.environ.get, _S3_VARIABLES)):
        return {}
    profile = os.environ.get("AWS_PROFILE") or "default"
    found: dict[str, str] = {}
    for variable, default, sections in (
        ("AWS_CONFIG_FILE", "~/.aws/config", (profile, f"profile {profile}")),
        ("AWS_SHARED_CREDENTIALS_FILE", "~/.aws/credentials", (profile,)),
    ):
        path = os.path.expanduser(os.environ.get(variable, default))
        parser = configparser.RawConfigParser(strict=False)
        if not _parsed(parser, path):
            raise CheckpointError(f"{path} is not a valid AWS settings file. Correct it.")
        for section in filter(parser.has_section, sections):
            found |= parser[section]
    usual = {ours: found[theirs] for theirs, ours in _S3_PROFILE.items() if theirs in found}
    if profile != "default" and not usual:
        raise CheckpointError(
            f"The AWS profile {profile!r} holds no access key. For SSO or a role, pass an obstore "
            "credential_provider in storage_options."
        )
    for key, names in (
        ("region", ("region", "default_region")),
        ("endpoint_url", ("endpoint", "endpoint_url", "endpoint_url_s3")),
    ):
        if key in found and not any(n in given or f"AWS_{n.upper()}" in os.environ for n in names):
            usual[names[0]] = found[key]
    return usual


def _parsed(parser: configparser.RawConfigParser, path: str) -> bool:
    try:
        parser.read(path)
    except (configparser.Error, UnicodeError):  # its text quotes the line, which may be a key
        return False
    return True


def _google_emulator() -> dict[str, Any]:
    if not (host := os.environ.get("STORAGE_EMULATOR_HOST")):
        return {}
    return {"base_url": host if "://" in host else f"http://{host}", "skip_signature": True}


def _azure_connection() -> dict[str, str]:
    text = os.environ.get("AZURE_STORAGE_CONNECTION_STRING", "")
    fields = (part.partition("=") for part in text.split(";"))
    return {_AZURE_FIELDS[key]: value for key, _, value in fields if key in _AZURE_FIELDS}
