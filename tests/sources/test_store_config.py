"""Settings resolve as in each cloud's own tools. Stores and token services are mocks on loopback.

A request for any other host goes to a proxy that refuses it, and fails the test.
"""

import hashlib
import json
import traceback
from datetime import datetime, timedelta, timezone
from urllib.parse import parse_qs, urlsplit

import pytest

import weight_loader as wl
from tests.sources.server import Files, Store, isolate, serving
from tests.support import assert_same, layers, write_file
from weight_loader.sources.store_config import store_arguments
from weight_loader.sources.urls import parse_url

pytest.importorskip("obstore")

TENSORS = layers(count=1, width=8)
KEYS = {"AWS_ACCESS_KEY_ID": "ENV", "AWS_SECRET_ACCESS_KEY": "s", "AWS_SESSION_TOKEN": "of-env"}
LATER = "2999-01-01T00:00:00Z"
ROLE = (
    "<AssumeRoleResponse><AssumeRoleResult><Credentials><AccessKeyId>ROLE</AccessKeyId>"
    f"<SecretAccessKey>s</SecretAccessKey><SessionToken>t</SessionToken><Expiration>{LATER}"
    "</Expiration></Credentials></AssumeRoleResult></AssumeRoleResponse>"
)
SSO = {"accessKeyId": "SSO", "secretAccessKey": "s", "sessionToken": "t", "expiration": 4e12}


class Fence(Files):
    do_CONNECT = do_PUT = do_POST = do_HEAD = Files.do_GET

    def route(self, path, query):
        self.close_connection = True
        self.answer(403)


class Tokens(Files):
    """Amazon's STS and SSO, Google's token exchange and an Azure host's identity service."""

    fault = None

    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        answer = {"access_token": "TOKEN", "expires_in": 3600, "expires_on": 4_000_000_000}
        answer |= {"roleCredentials": SSO, "resource": "storage", "token_type": "Bearer"}
        if b"AssumeRole" in body:
            self.answer(200, ROLE.encode())
        else:
            self.answer(200, json.dumps(answer).encode(), {"Content-Type": "application/json"})

    do_POST = do_GET


@pytest.fixture
def fence(tmp_path, monkeypatch):
    isolate(monkeypatch, tmp_path)
    with serving(tmp_path / "fence", Fence) as fence:
        for name in ("http_proxy", "https_proxy"):
            monkeypatch.setenv(name, fence.url)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield fence
    assert fence.requests == []


@pytest.fixture
def store(fence, tmp_path):
    (tmp_path / "store/bucket").mkdir(parents=True)
    write_file(tmp_path / "store/bucket/m.safetensors", TENSORS)
    with serving(tmp_path / "store", Store) as server:
        yield server


@pytest.fixture
def tokens(fence, tmp_path):
    with serving(tmp_path / "tokens", Tokens) as server:
        yield server.url


@pytest.fixture
def load(store, tmp_path, monkeypatch):
    def load(scheme, variables, profiles="", /, **options):
        (tmp_path / ".aws").mkdir(exist_ok=True)
        (tmp_path / ".aws/config").write_text(profiles)
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))
        url = f"{scheme}://bucket/m.safetensors"
        assert_same(wl.load(url, storage_options={"retries": 0, **options}), TENSORS)

    return load


def sent(store, header):
    return {headers[header] for *_, headers in store.requests}


def signed(store):
    """The access key and the region of the last request."""
    scope = store.requests[-1][2]["Authorization"].partition("Credential=")[2].split("/")
    return scope[0], scope[2]


@pytest.mark.parametrize("variable", ["AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"])
@pytest.mark.parametrize("option", ["endpoint", "endpoint_url", "aws_endpoint"])
def test_an_endpoint_in_the_call_wins(load, store, fence, variable, option):
    load("s3", KEYS | {variable: fence.url}, **{option: store.url})


def test_keys_in_the_call_are_not_blended_with_those_of_the_environment(load, store):
    load("s3", KEYS, endpoint=store.url, access_key_id="CALL", secret_access_key="s")
    assert signed(store)[0] == "CALL"
    assert sent(store, "x-amz-security-token") == {None}


@pytest.mark.parametrize(
    ("variables", "options", "region"),
    [
        ({}, {}, "profile"),
        ({"AWS_DEFAULT_REGION": "default"}, {}, "default"),
        ({"AWS_DEFAULT_REGION": "default", "AWS_REGION": "variable"}, {}, "variable"),
        ({"AWS_REGION": "variable"}, {"region": "option"}, "option"),
    ],
)
def test_each_setting_is_resolved_by_itself(load, store, variables, options, region):
    profile = f"[default]\nregion = profile\nendpoint_url = {store.url}\n"
    load("s3", KEYS | variables, profile, **options)
    assert signed(store) == ("ENV", region)


def test_a_services_section_gives_the_endpoint(load, store):
    load("s3", KEYS, f"[default]\nservices = a\n[services a]\ns3 =\n  endpoint_url = {store.url}\n")


def test_a_credential_process_is_asked_again_when_its_keys_expire(load, store, tmp_path):
    def answer(key):
        keys = {"Version": 1, "AccessKeyId": key, "SecretAccessKey": "s"}
        (tmp_path / "keys").write_text(json.dumps(keys | {"Expiration": soon}))

    soon = (datetime.now(timezone.utc) + timedelta(minutes=4)).isoformat()
    answer("FIRST")
    profile = f"[profile work]\ncredential_process = cat {tmp_path / 'keys'}\n"
    load("s3", KEYS | {"AWS_ENDPOINT_URL": store.url}, profile, profile="work")
    checkpoint = wl.open("s3://bucket/m.safetensors", storage_options={"profile": "work"})
    assert signed(store)[0] == "FIRST"
    answer("SECOND")
    checkpoint.load()
    assert signed(store)[0] == "SECOND"
    (tmp_path / "keys").unlink()
    with pytest.raises(wl.CheckpointError, match="CredentialRetrievalError"):
        checkpoint.load()


def test_a_profile_assumes_a_role(load, store, tokens):
    profiles = "[default]\nrole_arn = arn:aws:iam::123456789012:role/r\nsource_profile = base\n"
    profiles += "[profile base]\naws_access_key_id = BASE\naws_secret_access_key = s\n"
    load("s3", {"AWS_ENDPOINT_URL": tokens, "AWS_ENDPOINT_URL_S3": store.url}, profiles)
    assert signed(store)[0] == "ROLE"


def test_a_profile_signs_on_with_sso(load, store, tokens, tmp_path, monkeypatch):
    profile = f"[default]\nsso_start_url = {tokens}\nsso_region = eu-west-1\n"
    profile += "sso_account_id = 123456789012\nsso_role_name = r\n"
    variables = {"AWS_ENDPOINT_URL": tokens, "AWS_ENDPOINT_URL_S3": store.url}
    (cache := tmp_path / "sso").mkdir()
    # botocore finds the home folder when it is imported.
    monkeypatch.setattr("botocore.credentials.SSOProvider._SSO_TOKEN_CACHE_DIR", str(cache))
    with pytest.raises(wl.CheckpointError, match=r"SSO.*Log in"):
        load("s3", variables, profile)
    login = json.dumps({"accessToken": "t", "expiresAt": LATER})
    (cache / f"{hashlib.sha1(tokens.encode()).hexdigest()}.json").write_text(login)
    load("s3", variables, profile)
    assert signed(store)[0] == "SSO"


def test_a_settings_file_that_is_not_valid_is_not_quoted(load, store):
    broken = "SECRET\n[default"
    with pytest.raises(wl.CheckpointError, match="ConfigParseError") as caught:
        load("s3", {"AWS_ENDPOINT_URL": store.url}, broken)
    assert "SECRET" not in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize("status", [301, 400])
def test_a_bucket_is_followed_to_its_region(load, store, monkeypatch, status):
    def fault(_):
        is_right = "/eu-west-1/" in store.requests[-1][2].get("Authorization", "")
        return None if is_right else (status, {"x-amz-bucket-region": "eu-west-1"})

    monkeypatch.setattr(Store, "do_HEAD", Store.do_GET, raising=False)
    store.fault = fault
    load("s3", KEYS | {"AWS_ENDPOINT_URL": store.url})
    assert signed(store) == ("ENV", "eu-west-1")


@pytest.mark.parametrize("unsigned", [False, True])
def test_googles_external_account(load, store, tokens, tmp_path, unsigned):
    (tmp_path / "subject").write_text("jwt")
    account = {
        "type": "external_account",
        "audience": "//iam.googleapis.com/projects/1/locations/global/workloadIdentityPools/p",
        "subject_token_type": "urn:ietf:params:oauth:token-type:jwt",
        "token_url": tokens,
        "credential_source": {"file": str(tmp_path / "subject")},
    }
    (path := tmp_path / "account.json").write_text(json.dumps(account))
    load(
        "gs", {"GOOGLE_APPLICATION_CREDENTIALS": path}, base_url=store.url, skip_signature=unsigned
    )
    assert sent(store, "Authorization") == {None if unsigned else "Bearer TOKEN"}


@pytest.mark.parametrize("options", [{}, {"account_name": "account"}])
def test_a_connection_string_with_a_shared_access_signature(load, store, options):
    text = f"BlobEndpoint={store.url};SharedAccessSignature=sv=1&sig=a%2Bb%3D"
    load("az", {"AZURE_STORAGE_CONNECTION_STRING": text}, **options)
    assert {parse_qs(urlsplit(path).query)["sig"][0] for _, path, _ in store.requests} == {"a+b="}


def test_a_connection_strings_suffix_and_key_are_for_its_own_account(fence, monkeypatch):
    text = "DefaultEndpointsProtocol=https;AccountName=a;AccountKey=eA==;EndpointSuffix=core.test"
    monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", text)
    url = parse_url("az://bucket")
    assert store_arguments(url, {})["endpoint"] == "https://a.blob.core.test"
    assert not store_arguments(url, {"account_name": "b"}).keys() & {"endpoint", "account_key"}


def test_a_signature_in_the_call_wins_over_a_key_in_the_environment(load, store):
    variables = {"AZURE_STORAGE_ACCOUNT_NAME": "a", "AZURE_STORAGE_ACCOUNT_KEY": "eA=="}
    load("az", variables, endpoint=store.url, sas_key="sv=1&sig=x")
    assert sent(store, "Authorization") == {None}


def test_azures_library_finds_a_managed_identity(load, store, tokens):
    variables = {"IDENTITY_ENDPOINT": tokens, "IDENTITY_HEADER": "h", "AZURE_STORAGE_ACCOUNT": "a"}
    variables["AZURE_TOKEN_CREDENTIALS"] = "ManagedIdentityCredential"
    load("az", variables, endpoint=store.url)
    assert sent(store, "Authorization") == {"Bearer TOKEN"}
