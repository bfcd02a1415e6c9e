#!/bin/bash
if [ "$(cat /logs/artifacts/total.txt)" = 200 ]; then echo 1; else echo 0; fi >/logs/verifier/reward.txt
