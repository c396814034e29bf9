"""These tests check the address rules without opening a connection or asking a name server."""

import pytest

from workergate.jobs.addresses import are_public, is_listed, read_url


@pytest.mark.parametrize(
    "address",
    [
        *("127.0.0.1", "0.0.0.0", "10.1.2.3", "172.17.0.1", "192.168.0.1", "169.254.0.1"),
        *("100.64.0.1", "198.18.0.1", "192.0.0.100", "224.0.0.1", "255.255.255.255"),
        *("::1", "::", "fe80::1", "fd00::1", "ff0e::1", "fec0::1", "2001:db8::1"),
        *("::ffff:10.0.0.1", "::10.0.0.1", "64:ff9b::10.0.0.1", "2002:a00:1::"),
    ],
)
def test_one_address_that_is_not_public_spoils_a_host(address):
    assert not are_public([address])
    assert not are_public(["93.184.215.14", address])


def test_public_addresses_pass_in_any_wrapping():
    assert are_public(["93.184.215.14", "2606:2800::1", "::ffff:1.2.3.4", "64:ff9b::1.2.3.4"])


@pytest.mark.parametrize(
    "text",
    [
        *(
            "",
            "example.com/hook",
            "ftp://example.com",
            "file:///etc/hosts",
            "http://",
            "http://h:0",
        ),
        *(
            "http://h:99999",
            "http://h/a b",
            "http://h/\r\nX: 1",
            "http://bücher.example",
            "http://[",
        ),
        "http://h/" + "a" * 9000,
    ],
)
def test_what_is_no_plain_http_url_is_refused(text):
    with pytest.raises(ValueError, match=r"expected an http|longer than"):
        read_url(text)


def test_a_signed_query_is_not_rewritten():
    signed = "/a%2Fb/../c?X-Amz-Credential=key%2F2026&x=%7e+"

    assert read_url(f"https://bucket.example{signed}").raw_path_qs == signed


@pytest.mark.parametrize(
    ("url", "listed"),
    [
        ("http://minio:9000/b", True),
        ("http://MinIO./b", True),
        ("http://minio.example/b", False),
        ("http://minio@other/b", False),
        ("http://other/minio", False),
    ],
)
def test_only_the_host_itself_is_listed(url, listed):
    assert is_listed(read_url(url), ["minio"]) is listed
