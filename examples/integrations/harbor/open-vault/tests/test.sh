#!/bin/bash
if [ "$(cat /app/door)" = open ]; then echo 1; else echo 0; fi >/logs/verifier/reward.txt
