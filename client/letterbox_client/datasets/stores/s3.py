"""S3, through the client of s3fs.

Its own files take two requests for each image, and its listings a kilobyte for each name.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

from letterbox_client.datasets.remote import RemoteFile
from letterbox_client.datasets.stores.store import Body, Store, start_and_size


class S3(Store):
    """A bucket."""

    def __init__(self, system: Any) -> None:
        super().__init__(system)
        # Retries within retries would multiply the time that an outage takes to be reported.
        ours = {"max_pool_connections": 128, "retries": {"total_max_attempts": 1}}
        system.config_kwargs, system.retries = ours | system.config_kwargs, 1

    def _request(self, method: str, file: RemoteFile, key_as: str, **options: Any) -> Any:
        bucket, key, _ = self._system.split_path(file.address)
        options |= {"Bucket": bucket, key_as: key, **self._system.req_kw}
        return self._wait(self._system._call_s3, method, **options)

    def describe(self, file: RemoteFile) -> RemoteFile:
        if not file.is_folder:
            return super().describe(file)
        # The slash rules out an object that has the prefix's name, as some tools' markers do.
        if not self._request("list_objects_v2", file, "Prefix", MaxKeys=1).get("Contents"):
            raise FileNotFoundError
        return file

    def children(self, folder: RemoteFile) -> Iterator[RemoteFile]:
        prefix, token = self._system.split_path(folder.address)[1], dict[str, str]()
        while True:
            ask = partial(self._request, "list_objects_v2", folder, "Prefix", Delimiter="/")
            page = self.retrying(folder, partial(ask, **token))
            for each in page.get("CommonPrefixes", ()):
                yield RemoteFile(folder.address + each["Prefix"].removeprefix(prefix))
            for each in page.get("Contents", ()):
                if name := each["Key"].removeprefix(prefix):  # A folder's marker has no name.
                    yield RemoteFile(folder.address + name, "", each["Size"], _version(each))
            if not page.get("IsTruncated"):
                return
            token = {"ContinuationToken": page["NextContinuationToken"]}

    def open(self, file: RemoteFile, start: int) -> Body:
        wanted = {"Range": f"bytes={start}-"} if start else {}
        response = self._request("get_object", file, "Key", **wanted)
        start, size = start_and_size(response.get("ContentRange"), response.get("ContentLength"))
        body = response["Body"]
        return self._streamed(start, size, _version(response), body.read, body.close)


def _version(facts: dict[str, Any]) -> str | None:
    return facts.get("ETag", "").strip('"') or None
