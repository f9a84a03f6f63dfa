"""The back end for S3, GCS, Azure and any other pyarrow file system but the local one."""

from io import BufferedIOBase
from typing import BinaryIO, cast

from tune_resume.storage.backend import Backend, Fill

RETRY_S = 300.0
STORES_WITHOUT_FOLDERS = ("s3", "gcs")  # a key needs no parent, and making one costs requests


class ObjectStore(Backend):
    has_os_paths = False
    renames_folders = False
    can_append = False
    may_lag = True
    parallel_reads = 16

    @property
    def retry_s(self) -> float:
        return RETRY_S

    def describe(self, path: str) -> str:
        return f"{self.fs.type_name}://{path}"

    def open(self, path: str) -> BufferedIOBase:
        return cast(BufferedIOBase, self.fs.open_input_file(path))

    def create(self, path: str) -> BinaryIO:
        return cast(BinaryIO, self.fs.open_output_stream(path, compression=None))

    def replace(self, path: str, fill: Fill) -> None:
        with self.create(path) as stream:
            fill(stream)

    def make_folder(self, path: str) -> None:
        if self.fs.type_name not in STORES_WITHOUT_FOLDERS:
            self.fs.create_dir(path)

    def move(self, source: str, target: str) -> None:
        self.fs.move(source, target)
