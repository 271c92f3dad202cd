"""Reads an export with the official CloudEvents SDK, and prints the main fields of each line.

usage: read_export.py FILE
"""

import json
import sys

from cloudevents.core.formats.json import JSONFormat


def main(path: str) -> None:
    with open(path, "rb") as lines:
        for line in lines:
            event = JSONFormat().read(None, line)
            run_id, seq = event.get_extension("runid"), event.get_extension("seq")
            print(json.dumps([run_id, seq, event.get_type(), event.get_id(), event.get_data()]))


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(sys.argv[1])
