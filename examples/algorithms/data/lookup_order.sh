# Reads {"id": ...} and prints that order.
id=$(sed -n 's/.*"id":"\([A-Za-z0-9]*\)".*/\1/p')
grep -F "\"id\": \"$id\"" data/orders.jsonl || { echo "there is no such order" >&2; exit 1; }
