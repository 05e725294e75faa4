"""What a URL says, and what of it may be shown or kept."""

import re
from urllib.parse import unquote

from samestep.text import printable, printable_lines

SUFFIXES = (".tar", ".tar.gz", ".tgz")
# The parameters that grant access, and say nothing of which file is meant: those of S3 and its like, Google
# Cloud Storage, CloudFront and Azure.
_SIGNING = re.compile(
    r"x-(amz|goog|oss)-(algorithm|credential|date|expires|signedheaders|signature(-version)?|security-token)"
    r"|(aws|oss)accesskeyid|googleaccessid|signature|expires|policy|key-pair-id|security-token"
    r"|sig|s[eiprstv]|sip|spr|srt|sk([estv]|[ot]id)",
    re.IGNORECASE,
)
# These may also choose the file, unless the path does.
_TOKEN = re.compile(r"(access_|auth_?)?token|auth_key|hmac|exp", re.IGNORECASE)
_FOR_ONE_OBJECT = re.compile(r"[?&](x-(amz|goog|oss)-signature=|\w*access(key)?id=|sr=b(&|$))", re.IGNORECASE)
# A password may hold a slash or an @. A port is none, and neither is Azure's `container@account`.
_PASSWORD = re.compile(r"(://[^/\s:@\[]*):(?!\d+/|:)((?:(?!::\w+://)\S)*?)@(?=[^/@\s]*(?:/|\s|::|$))")
_HTTP_USER = re.compile(r"(https?://)([^/\s?]*)@")
_HTTP_QUERY = re.compile(r"(https?://[^\s?]*)\?[^\s'\"]*")
_SHORTEST_SECRET = 4


def is_remote(url: str) -> bool:
    return "://" in url


def is_http(url: str) -> bool:
    return url.startswith(("http://", "https://"))


def ends_in_http(url: str) -> bool:
    """Also behind others in a chain, as in `simplecache::https://host/a.tar`."""
    return is_http(url) or "::http://" in url or "::https://" in url


def split_query(url: str) -> tuple[str, str]:
    """The query keeps its `?`. Only HTTP has one: elsewhere that is a wildcard."""
    path, mark, query = url.partition("?") if ends_in_http(url) else (url, "", "")
    return path, mark + query


def public(url: str) -> str:
    """A URL without the password or the signature that it may carry."""
    return _without_login(split_query(url)[0])


def shown(url: str) -> str:
    """For messages."""
    return printable(public(without_password(url)))  # First, since a password may hold a `?`.


def scrubbed(text: object, url: str = "") -> str:
    """A library's message, which may quote `url` in pieces, or another to which that was redirected."""
    clean = _without_login(_HTTP_QUERY.sub(r"\1", str(text)))
    path, query = split_query(url)
    logins = [match[2] for pattern in (_PASSWORD, _HTTP_USER) for match in pattern.finditer(path)]
    secrets = [*re.split("[/:@]", "/".join(logins)), *re.findall("=([^&]*)", query)]
    for secret in sorted({*secrets, *map(unquote, secrets)}, key=len, reverse=True):
        if len(secret) >= _SHORTEST_SECRET and secret not in public(url):
            clean = clean.replace(secret, "***")
    return printable_lines(clean)


def _without_login(text: str) -> str:
    """Over HTTP, a user's name is often a token."""
    return _HTTP_USER.sub(r"\1", without_password(text))


def without_password(text: str) -> str:
    return _PASSWORD.sub(r"\1@", text)


def unsigned(url: str) -> str:
    """The same for every signature of one file."""
    path, query = split_query(url)
    parameters = [(each.partition("=")[0].lower(), each) for each in query[1:].split("&") if each]
    signed = any(name == "sig" or name.endswith("signature") for name, _ in parameters)
    kept = [
        each
        for name, each in parameters
        if not (signed and _SIGNING.fullmatch(name))
        and not (path.endswith(SUFFIXES) and (name == "expires" or _TOKEN.fullmatch(name)))
    ]
    return f"{path}?{'&'.join(kept)}" if kept else path


def folder_of(url: str) -> str:
    """With the file's query, unless that is a signature which no other file would accept."""
    path, query = split_query(url)
    return path.rpartition("/")[0] + ("" if _FOR_ONE_OBJECT.search(query) else query)


def inside(folder: str, name: str) -> str:
    """The folder's query goes to a name that has none of its own."""
    path, query = split_query(folder)
    return f"{path.rstrip('/')}/{name}{'' if '?' in name else query}"
