#!/bin/bash
python - >/logs/verifier/reward.txt <<'END'
import json
from urllib.request import urlopen

print(int(json.load(urlopen("http://warehouse:8000")) == {"bolts": 12, "nuts": 10, "washers": 10}))
END
