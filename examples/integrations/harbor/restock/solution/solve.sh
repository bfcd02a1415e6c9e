#!/bin/bash
python - <<'END'
import json
from urllib.request import urlopen

for item, count in json.load(urlopen("http://warehouse:8000")).items():
    if count == 0:
        urlopen(f"http://warehouse:8000/{item}", data=b"")
END
