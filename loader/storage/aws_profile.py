"""Where S3 is, and whom to trust there, as the AWS variables and the profile in use have it."""

import os
import re
from typing import Any, NamedTuple
from urllib.parse import quote

import botocore.exceptions
import botocore.session
from botocore.utils import ensure_boolean


class Profile(NamedTuple):
    """The settings of an AWS profile, with the variables that override them applied."""

    endpoint: str | None = None
    region: str | None = None
    ca_bundle: str | None = None
    addressing_style: str | None = None  # "virtual" puts the bucket's name in the host's
    fips: bool = False
    dualstack: bool = False

    def bucket_url(self, bucket: str, region: str, endpoint: str | None) -> str:
        """The bucket's address at that endpoint, or at Amazon's for the region."""
        if endpoint:
            is_in_host = self.addressing_style == "virtual"
        else:
            service = "s3" + "-fips" * self.fips + ".dualstack" * self.dualstack
            domain = "amazonaws.com.cn" if region.startswith("cn-") else "amazonaws.com"
            endpoint = f"https://{service}.{region}.{domain}"
            is_in_host = self.addressing_style != "path"
        if is_in_host and re.fullmatch("[a-z0-9-]+", bucket):  # No certificate covers more dots.
            return endpoint.replace("://", f"://{bucket}.", 1)
        return f"{endpoint}/{quote(bucket)}"


def read_profile() -> Profile:
    """Raises botocore's errors for a profile that does not exist, or a file that is malformed."""
    session = botocore.session.Session()
    setting, profile = session.get_config_variable, session.get_scoped_config()
    # botocore works the endpoint out only for a whole client, which takes far longer to make.
    services = session.full_config.get("services", {})
    if "services" in profile and profile["services"] not in services:
        raise botocore.exceptions.InvalidConfigError(
            error_msg=f"there is no section [services {profile['services']}]"
        )
    endpoint = (
        os.environ.get("AWS_ENDPOINT_URL_S3")
        or os.environ.get("AWS_ENDPOINT_URL")
        or _for_s3(services.get(profile.get("services"), {})).get("endpoint_url")
        or profile.get("endpoint_url")
    )
    dualstack = _for_s3(profile).get("use_dualstack_endpoint", setting("use_dualstack_endpoint"))
    return Profile(
        endpoint=None if setting("ignore_configured_endpoint_urls") else endpoint,
        region=os.environ.get("AWS_REGION") or setting("region"),
        ca_bundle=setting("ca_bundle") or None,
        addressing_style=_for_s3(profile).get("addressing_style"),
        fips=bool(setting("use_fips_endpoint")),
        dualstack=ensure_boolean(dualstack),
    )


def _for_s3(section: dict[str, Any]) -> dict[str, str]:
    """The settings that are indented below `s3 =`."""
    nested = section.get("s3")
    return nested if isinstance(nested, dict) else {}
