# Reads {"query": ...} and prints [{id, score, text}], best first. A production tool would query a search index.
awk '
    NR == 1 { sub(/^[^:]*:/, ""); words = split(tolower($0), query, /[^a-z0-9]+/); next }
    {
        score = 0
        for (n = 1; n <= words; n++) if (length(query[n]) > 3 && index(tolower($0), query[n])) score++
        id = substr($1, 1, length($1) - 1)
        if (score) printf "%d {\"id\": \"%s\", \"score\": %d, \"text\": \"%s\"}\n", score, id, score, substr($0, length($1) + 2)
    }
' - data/handbook.txt | sort -rn | head -n 5 | cut -d ' ' -f 2- | paste -s -d , - | { read -r hits; echo "[$hits]"; }
