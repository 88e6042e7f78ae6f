"""The known differences from Flink, under their names in docs/reference/flink.md.

For each suite, patterns match the lines that the test reports: `expression of [row] => our result, not Flink's`.
"""

DIFFERENCES = {
    "A pattern's bounded count": {"patterns": [r"B\{1,2\} C"]},
    "A pattern's last matches": {"patterns": [r"PATTERN \(A B\* C\) DEFINE A AS SUM.* not \[\]$"]},
    "Matches of the same rows": {"patterns": [r'PATTERN \(A\+\? B\+ C.*\["a", "2025-01-01 00:02:12", 1, 6,']},
    "Dates that do not exist": {"reading_times": [r'of \["(2023-02-30|2024-13-01|2024-03-10 24).* => null']},
    "Text that is no time": {
        "reading_times": [
            r'=> null, not ("\+1705471|-9223372036854775808)',
            r'AS DATE\) of \["(000101|6 May 2024|16 Sep 2024|2024-05|20240506070809|991231)",.* => null',
            r'AS DATE\) of \["[^"]* (PST|EDT|CEST)",.* => null',
        ]
    },
    "More forms of times": {
        "reading_times": [r"^(TO_TIMESTAMP\(s\)|TRY_CAST).*, not null$", r'"31/01/1985".*, not null$']
    },
    "`hh` with no `a`": {"reading_times": [r'^TO_TIMESTAMP.*(09|12):02:03", "yyyy-MM-dd hh:mm:ss"']},
    "Offsets in text": {"reading_times": [r'^TO_TIMESTAMP_LTZ.*(XXX| Z| z)"\] => "']},
    "Fractions of a second": {
        "reading_times": [r'03\.123456", .* => ("2024-03-10 01:02:03.123456|1710050523)'],
        "logic": [r"^TO_TIMESTAMP_LTZ\(m, 0\)"],
        "times": [r"^CAST\(CAST\(ts AS TIME(\(3\))?\)", r"INTERVAL '0.5' SECOND", r"^CAST\(ROW\(t0, t6\)"],
    },
    "Timestamps in JSON": {"logic": [r"^JSON_STRING\(ts\)"]},
    "Text as a number": {
        "casts": [r'BIGINT\) of \["1e3"\] => 1000', r'DECIMAL\(6, 2\)\)+ of \["T"\] => null'],
        "strings": [r'DECIMAL\(5, 1\)\) of \["a"\] => null'],
    },
    "AVG of integers": {"relational": [r"^SELECT k, AVG\(v\) FROM"]},
    "Times before 1970": {"times": [r'^(EXTRACT|FLOOR|CAST\(CAST\(ts AS TIMESTAMP\(0\)).* of \["1969']},
    "Calendar arithmetic": {
        "times": [r"^CEIL\(ts TO WEEK\)", r'^TIMESTAMPDIFF\(MONTH.* of \["2024-02-29', r"d \+ INTERVAL '25' HOUR"],
        "zones_new_york": [r"TO DAY\) of .*1730614200000"],
    },
    "`zzzz`": {"zones_new_york": [r"refused: .*zzzz is not supported"]},
    "Wide decimals": {
        "decimals": [
            r"^([wx] \+ .|. \+ [wx]|[wx] \* (m|1\.1)|[mi] \* [wx]|m \* m \* m \* m \* m) (of .* => \"|=> type)",
            r"^(. % .|(FLOOR|CEIL)\(.\)|(ROUND|TRUNCATE)\(m, 4\)) => type",
            r"^SIGN\(.\)",
        ]
    },
    "Characters beyond ASCII": {
        "strings": [r"^(INITCAP|JSON_QUOTE)\(s\) of .*\\u", r"^(.PAD|SPLIT|OVERLAY|REPLACE)\(.* of .*\\ud83d"],
        "regexes": [r'"\(\?i\)\(\\u00e4\)"'],
    },
    "Edges of string functions": {
        "strings": [
            r'^UNHEX\(s\) of \["a"\]',
            r'^STR_TO_MAP\(s\) of \["a,b,,c"\]',
            r"^LOCATE\('', s, 4\)",
            r"^OVERLAY.* FOR 0\)",
            r"^s SIMILAR TO '%\.%'",
        ]
    },
    "The order in JSON": {"json": [r"^JSON_QUERY\(j, '(\$|(lax )?\$\.o|\$\.\.\[\?\(@.n > 1\)\])'.* => \".*, not \""]},
    "JSON paths with several matches": {
        "json": [
            r"^JSON_VALUE.*refused: JSON_VALUE gives a single value",
            r"^JSON_EXISTS\(j, '.*(\*|\.\.|\?|:|,\d).*'\) of .* => false, not true$",
            r"refused: .*\['a','z'\] is not supported",
        ]
    },
    "Broken JSON": {"json": [r"^JSON_VALUE\(j, 'lax .*\{broken"]},
}
