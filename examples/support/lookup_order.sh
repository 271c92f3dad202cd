#!/bin/sh
# The arguments arrive as {"id":"A1"}, already checked against the tool's schema.
id=$(cut -d '"' -f 4)
grep -e '^id,' -e "^$id," orders.csv
