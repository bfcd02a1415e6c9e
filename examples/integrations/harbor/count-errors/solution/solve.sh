#!/bin/bash
grep -c "^[0-9:]* $LEVEL " server.log >count.txt
