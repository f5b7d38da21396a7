"""What obstore is told: an explicit option, then the environment, then the cloud's own files.

Those files, and every way to obtain credentials, are left to the cloud's own library.
"""

import os
import re
from collections.abc import Mapping
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any

from ..errors import CheckpointError, WeightLoaderError, import_extra
from ..waiting import interruptibly
from .transport import WEB_OPTIONS, Patience
from .urls import Url

Config = dict[str, Any]

NO_CREDENTIALS = (
    "no credentials were found, or its settings are not valid ({}). Log in with the cloud's own "
    'tool or pass storage_options; a public bucket needs {{"skip_signature": True}}'
)
_PREFIX = re.compile(r"^(aws|google|azure_storage|azure)_")
_ALIASES = {
    "s3": {"endpoint_url": "endpoint", "endpoint_url_s3": "endpoint", "token": "session_token"},
    "gs": {"service_account_path": "service_account"},
    "az": {"access_key": "account_key", "master_key": "account_key", "sas_token": "sas_key"},
}
# An option or a variable that matches says how to sign, in a way that obstore knows by itself.
_SIGNING = re.compile(
    r"credential_provider|skip_signature|key$|token|secret|service_account|container_cred|role_arn"
    r"|msi_|client_id|use_emulator|use_azure_cli"
)
_import = partial(import_extra, extra="remote", purpose="Finding a store's settings")


def store_arguments(url: Url, options: Mapping[str, Any]) -> Config:
    if url.userinfo or (url.query and url.scheme != "az"):
        raise ValueError(
            f"{url} was given with a user, a password or a query; pass credentials in "
            "storage_options or the environment, or give a signed https:// URL"
        )
    given: Config = {"sas_key": url.query} if url.query else {}
    for key, value in {**options, **options.get("config", {})}.items():
        if key not in (*WEB_OPTIONS, "client_options", "config") and value is not None:
            key = _PREFIX.sub("", key.lower())
            given[_ALIASES[url.scheme].get(key, key)] = value
    timeout = timedelta(seconds=Patience.of(options).timeout)
    # Unless gzip is accepted, Google sends a gzipped object with no length, which obstore refuses.
    headers = {"Accept-Encoding": "gzip"} if url.scheme == "gs" else {}
    client = {
        "allow_http": True,  # has an effect only where the user names an http:// endpoint
        "connect_timeout": timeout,
        "read_timeout": timeout,
        "timeout": timedelta(days=1),  # a slow transfer is no fault while bytes keep coming
        "default_headers": headers | dict(options.get("headers") or {}),
    }
    clouds: Config = {"s3": partial(_aws, url.host, client), "gs": _google, "az": _azure}
    try:
        config: Config = interruptibly(partial(clouds[url.scheme], given))
    except WeightLoaderError:
        raise
    except Exception as error:
        cause = type(error).__name__  # its text can quote a key
    else:
        client |= options.get("client_options", {})
        # Reads are retried by us, so that they resume, and stop when the load does.
        return {"retry_config": {"max_retries": 0}, **config, "client_options": client}
    raise CheckpointError(f"{url} cannot be reached: {NO_CREDENTIALS.format(cause)}.")


def _says_how_to_sign(settings: Mapping[str, Any]) -> bool:
    return any(
        _SIGNING.search(key) and str(value).lower() not in ("", "false", "0")
        for key, value in settings.items()
        if not key.startswith(("sse_", "encryption_"))
    )


def _variables(*prefixes: str) -> Config:
    return {name.lower(): value for name, value in os.environ.items() if name.startswith(prefixes)}


def _fixed(**credential: str | None) -> Config:
    """As a provider: obstore would blend plain options with the environment's credentials."""
    provider = {**credential, "expires_at": None}.copy
    return {"credential_provider": provider, "skip_signature": False}


def _aws(bucket: str, client: Config, given: Config) -> Config:
    session = _import("botocore.session").Session(profile=given.pop("profile", None))
    setting, profile = session.get_config_variable, session.get_scoped_config()
    region = given.pop("default_region", os.getenv("AWS_REGION")) or setting("region")
    usual: Config = {"region": region} if region else {}
    if not setting("ignore_configured_endpoint_urls"):
        finder = _import("botocore.configprovider").ConfiguredEndpointProvider
        endpoint = os.getenv("AWS_ENDPOINT_URL_S3") or os.getenv("AWS_ENDPOINT")
        if endpoint := endpoint or finder(session.full_config, profile, "s3").provide():
            usual["endpoint"] = endpoint
    config = usual | given
    session.set_config_variable("region", config.get("region", "us-east-1"))  # for a role's STS
    style = (setting("s3") or {}).get("addressing_style")
    if style == "virtual" and "endpoint" in usual and "endpoint" not in given:
        config["endpoint"] = usual["endpoint"].replace("://", f"://{bucket}.", 1)
        config["virtual_hosted_style_request"] = True
    if "endpoint" in config:
        config["aws_endpoint_url_s3"] = config["endpoint"]  # the one that obstore prefers
    if bundle := setting("ca_bundle"):
        client["root_certificate"] = Path(bundle).expanduser().read_bytes()
    if "access_key_id" in given and not given.get("skip_signature"):
        keys = {key: given[key] for key in ("access_key_id", "secret_access_key")}
        return _fixed(**keys, token=given.get("session_token")) | config
    if _says_how_to_sign(given) or _says_how_to_sign(_variables("AWS_SKIP_SIGNATURE")):
        return config
    if metadata := given.get("metadata_endpoint") or os.getenv("AWS_METADATA_ENDPOINT"):
        session.set_config_variable("ec2_metadata_service_endpoint", metadata)
    if session.get_credentials() is None:
        raise _import("botocore.exceptions").NoCredentialsError
    # With no lifetime, botocore is asked each time, and it knows when to renew them.
    provider = _import("obstore.auth.boto3").Boto3CredentialProvider(session, ttl=timedelta())
    provider()  # a login that has expired fails here, and once
    return {"credential_provider": provider} | config


def _google(given: Config) -> Config:
    if (host := os.getenv("STORAGE_EMULATOR_HOST")) and "base_url" not in given:
        emulator = {"base_url": host if "://" in host else f"http://{host}"}
        given = emulator | {"skip_signature": not _says_how_to_sign(given)} | given
    if given.get("skip_signature"):
        return {"bearer_token": "unsent"} | given  # or obstore reads files that it may not know
    variables = _variables("GOOGLE_SERVICE_ACCOUNT", "GOOGLE_SKIP", "GOOGLE_BEARER")
    path = given.get("application_credentials")
    if _says_how_to_sign(given) or (_says_how_to_sign(variables) and not path):
        return given
    # Scopes come later: with them, the library also asks the cloud for a project's name.
    auth = _import("google.auth")
    credentials, _ = auth.load_credentials_from_file(path) if path else auth.default()
    if isinstance(credentials, _import("google.oauth2.service_account").Credentials):
        return given  # obstore reads the same file, and can then sign URLs for a forked child
    scopes = ["https://www.googleapis.com/auth/cloud-platform"]
    credentials = _import("google.auth.credentials").with_scopes_if_required(credentials, scopes)
    provider = _import("obstore.auth.google").GoogleCredentialProvider(credentials)
    return given | {"credential_provider": provider}


def _azure(given: Config) -> Config:
    variables = {"account_name": "AZURE_STORAGE_ACCOUNT", "account_key": "AZURE_STORAGE_KEY"}
    usual: Config = {key: os.getenv(name) for key, name in variables.items()}  # those of `az`
    if text := given.pop("connection_string", os.getenv("AZURE_STORAGE_CONNECTION_STRING")):
        service = _import("azure.storage.blob").BlobServiceClient.from_connection_string(text)
        endpoint, _, signature = service.url.partition("?")
        usual = {"endpoint": endpoint.rstrip("/"), "sas_key": signature}
        usual["account_key"] = getattr(service.credential, "account_key", None)
        # obstore wants a name, though it is not used with a signature and an endpoint.
        usual["account_name"] = service.account_name or given.get("account_name", "unnamed")
    if usual["account_name"] and given.get("account_name") not in (None, usual["account_name"]):
        usual = {}  # they are another account's
    if _says_how_to_sign(given):
        usual["account_key"] = usual["sas_key"] = None
    config = {key: value for key, value in usual.items() if value} | given
    for key, field in (("account_key", "access_key"), ("sas_key", "sas_token"), ("token", "token")):
        if key in config:
            return _fixed(**{field: config[key]}) | config
    others = _variables("AZURE_STORAGE_", "AZURE_SKIP", "AZURE_MSI", "AZURE_USE", "AZURE_FABRIC")
    if _says_how_to_sign(config) or _says_how_to_sign(others):
        return config
    return config | {"credential_provider": _import("obstore.auth.azure").AzureCredentialProvider()}
