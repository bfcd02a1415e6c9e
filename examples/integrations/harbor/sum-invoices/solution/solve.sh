#!/bin/bash
total=0
for amount in $(tail -n +2 march.csv | cut -d, -f2); do total=$((total + amount)); done
echo $total >/logs/artifacts/total.txt
