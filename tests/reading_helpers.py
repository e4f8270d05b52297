"""Writing data files and reading their documents."""

from slmzoo.preprocessing.reader import DatasetReader
from slmzoo.preprocessing.sources import to_sources


def read_documents(*data, **options):
    with DatasetReader(to_sources(data)) as reader:
        return list(reader.documents(**options))


def write_file(path, content):
    path.parent.mkdir(exist_ok=True, parents=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path
