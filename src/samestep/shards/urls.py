"""What a shard's URL says, and what of it may be shown or kept."""

import re

from samestep.text import printable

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


def is_remote(url: str) -> bool:
    return "://" in url


def is_http(url: str) -> bool:
    return url.startswith(("http://", "https://"))


def split_query(url: str) -> tuple[str, str]:
    """The query keeps its `?`. Only HTTP has one: elsewhere that is a wildcard."""
    path, mark, query = url.partition("?") if is_http(url) else (url, "", "")
    return path, mark + query


def public(url: str) -> str:
    """A URL without the password or the signature that it may carry."""
    if not is_http(url):
        return url
    scheme, _, rest = split_query(url)[0].partition("://")
    host, slash, path = rest.partition("/")
    return f"{scheme}://{host.rpartition('@')[2]}{slash}{path}"


def shown(url: str) -> str:
    """For messages."""
    return printable(public(url))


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
