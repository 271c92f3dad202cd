#!/bin/sh
# The side effect: each execution appends one line to refunds.log.
id=$(cut -d '"' -f 4)
total=$(grep "^$id," orders.csv | cut -d , -f 3)
[ -n "$total" ] || { echo "there is no order $id" >&2; exit 1; }
echo "$RUNLOG_RUN_ID $id $total" >>refunds.log
echo "Refunded \$$total."
