"""The suites of expressions: each function is crossed with values at its edges."""

from itertools import product

from tests.flink.suites import ExpressionSuite

suite = ExpressionSuite.of


def each(template, *choices):
    """The template filled in every way. A choice is a list, or words."""
    return [template.format(*parts) for parts in product(*(c.split() if isinstance(c, str) else c for c in choices))]


def listed(text):
    return [item.strip() for line in text.splitlines() for item in line.split(" ; ") if item.strip()]


def quoted(texts):
    return ["'" + text.replace("'", "''") + "'" for text in texts]


TIME_TEXTS = {
    "yyyy-MM-dd HH:mm:ss": "2024-03-10 13:02:03|2024-03-10 13:02:03.25|2024-3-1 1:2:3|2024-03-10|2023-02-30 01:02:03"
    "|2024-03-10 24:00:00|2024-13-01 00:00:00|2024-03-10T01:02:03|soon|2024-11-03 01:30:00|2024-03-10 02:30:00",
    "yyyy-MM-dd hh:mm:ss": "2024-03-10 09:02:03|2024-03-10 13:02:03|2024-03-10 12:02:03|2024-03-10 00:02:03",
    "yyyy-MM-dd hh:mm a": "2024-03-10 12:02 AM|2024-03-10 12:02 PM|2024-03-10 01:02 PM",
    "yyyy-MM-dd HH:mm:ss.SSS": "2024-03-10 01:02:03|2024-03-10 01:02:03.250|2024-03-10 01:02:03.2|2024-03-10",
    "yyyy-MM-dd HH:mm:ss.SSSSSS": "2024-03-10 01:02:03.123456",
    "yyyy-MM-dd HH:mm:ss[.SSS]": "2024-05-06 07:08:09|2024-05-06 07:08:09.250",
    "dd.MM.yyyy[ HH:mm[:ss]]": "06.05.2024|06.05.2024 07:08|06.05.2024 07:08:09",
    "[yyyy/MM/dd][dd.MM.yyyy]": "2024/05/06|06.05.2024",
    "dd/MM/yy": "31/01/85|31/01/05|31/01/30|31/01/69|31/01/1985|2024-05-06 07:08:09",
    "yyyyMMddHHmmss": "20240506070809",
    "yyMMdd": "991231|000101",
    "d MMM yyyy": "6 May 2024|16 Sep 2024",
    "EEE, d MMMM yyyy": "Mon, 6 May 2024",
    "yyyy-DDD": "2024-366",
    "yyyy-MM": "2024-05",
    "HH:mm": "07:08",
    "yyyy-MM-dd'T'HH:mm:ssXXX": "2024-05-06T07:08:09+02:00|2024-05-06T23:08:09Z",
    "yyyy-MM-dd HH:mm:ss Z": "2024-05-06 07:08:09 -0330",
    "yyyy-MM-dd HH:mm:ss z": "2024-05-06 07:08:09 UTC|2024-01-06 07:08:09 PST|2024-07-06 07:08:09 EDT"
    "|2024-07-06 07:08:09 CEST|2024-05-06 07:08:09 GMT+02:00",
}
WRITTEN_PATTERNS = listed("""
    y yy yyy yyyy ; M MM MMM MMMM ; d dd D DDD ; E EEEE ; H HH h hh k K a ; m mm s ss
    S SS SSS SSSSSS ; Q QQ QQQ ; QQQQ
    YYYY-ww ; MMMMM EEEEE ; e c ; W ; G ; A ; n ; HH:mm[:ss] ; 'at' h 'o''clock' ; uuuu LLL
""")
MOMENTS = listed("""
    2024-02-29 13:04:05.678 ; 2023-12-31 23:59:59.999 ; 2021-01-03 00:00:00 ; 1969-12-31 23:59:58.5
    2024-11-03 01:30:00 ; 2024-03-10 02:30:00 ; 2024-07-31 12:00:00
""")
UNITS = "YEAR QUARTER MONTH WEEK DAY HOUR MINUTE SECOND"
FIELDS = f"{UNITS} DOY DOW ISODOW ISOYEAR DECADE CENTURY MILLISECOND MICROSECOND EPOCH"
ZONED = [
    "DATE_FORMAT(TO_TIMESTAMP_LTZ(ms, 3), 'yyyy-MM-dd HH:mm')",
    *each("FROM_UNIXTIME(ms / 1000, {})", quoted(["X XX XXX Z", "z zzz", "zzzz", "u E", "yy w D hh a"])),
    *each("CONVERT_TZ(s, {}, {})", "'America/New_York' 'Europe/Berlin' 'GMT+08:00' 'PST'", "'UTC' 'Asia/Kolkata'"),
    *each("CAST(TO_TIMESTAMP_LTZ(ms, 3) AS {})", "STRING DATE TIMESTAMP(3) TIMESTAMP_LTZ(0)"),
    *listed("""
        CAST(ts AS TIMESTAMP_LTZ(3)) ; CAST(s AS TIMESTAMP_LTZ(3)) ; UNIX_TIMESTAMP(s) ; FROM_UNIXTIME(ms / 1000)
        TO_TIMESTAMP_LTZ(s, 'yyyy-MM-dd HH:mm:ss', 'America/New_York')
        TO_TIMESTAMP_LTZ(s) ; HOUR(TO_TIMESTAMP_LTZ(ms, 3))
        FLOOR(TO_TIMESTAMP_LTZ(ms, 3) TO DAY) ; CAST(TO_TIMESTAMP_LTZ(ms / 1000, 0) AS STRING)
    """),
]
ZONED_COLUMNS = {"s": "STRING", "ts": "TIMESTAMP(3)", "ms": "BIGINT"}
ZONED_ROWS = [
    (text, text, ms)
    for text, ms in [
        ("2024-11-03 01:30:00", 1730610600000),
        ("2024-03-10 02:30:00", 1730614200000),
        ("2024-10-27 02:30:00", 1704067200123),
        ("2024-06-01 12:00:00", 1719792000000),
    ]
]

TEXTS = ["", "a", "Hello wOrld", "  pad  ", "a,b,,c", "größe ß", "x😀y", "12", "-1.50", "o'neil mc-x_y 2b", None]
REGEX_TEXTS = [
    "",
    "ab",
    "ab\n",
    "ab\r\n",
    "ab\n\n",
    "a\nb\n",
    "aab abb",
    "price: $42, 17",
    "ÄÖ äö",
    "a\u2028b",
    "b\r",
    None,
]
URLS = [
    "https://u:p@a.example:8080/x/y.php?k=1&kk=2&k=3#top",
    "http://a.example",
    "ftp://h/a%20b+c?k=",
    "/x?k=%zz",
    "*~",
]
NUMBER_TEXTS = [
    " 12 ",
    "+5",
    "1.9",
    "1e3",
    ".5",
    "5.",
    "300",
    "1,000",
    "0x1F",
    "NaN",
    "-Infinity",
    "1.005",
    "yes",
    "T",
    "0",
]
REGEXES = listed(r"""
    b$ ; (\w+)$ ; ^(a)b$ ; $ ; \s*$ ; (b|\n)$ ; (?m)(\w)$ ; (?m)^(\w) ; b\Z ; b\z
    (a).b ; (?s)(a.*)$ ; (.+) ; (a*) ; a*? ; \b(\w)
    (?i)(ä) ; (?iu)(ä) ; (?i)(AB) ; (?U)(\w+) ; (\p{L}+) ; (\p{Lower}+)
    ([a-z&&[^b]]+) ; ([^\s$]+) ; \Q$\E(\d+) ; (?<n>a)b
    (a)(?=b) ; (a)(?!b) ; (?<=\$)(\d+) ; (?<!a)(b) ; (\w)\1 ; (?<n>\w)\k<n> ; (?>a+)(b)
    (a++)b ; (?=.*b)(?=.*a)(.+)$ ; (a)|b
""")
JSON_TEXTS = [
    '{"a":1,"l":[{"n":1,"s":"x"},{"n":2,"s":"y","t":true},{"n":3.5,"o":{"n":4}}],"o":{"n":"z","e":[]},"z":null}',
    '{"a":"text","l":[],"o":{"x y":[1,2,3]}}',
    '{"l":[5,6,7,8],"a":[[1],[2,3]]}',
    '[{"n":1},{"n":null},{"n":"2"}]',
    "{broken",
    None,
]
JSON_PATHS = listed("""
    $ ; $.a ; $.z ; $.missing ; $.o ; $.l[0] ; $.l[-1] ; $.l[9] ; $.l[*] ; $.l[*].n
    $.o.* ; $.o['x y'] ; $[0].n ; $..n ; $..o.n
    $..[0] ; $.l[1:3] ; $.l[:2] ; $.l[-2:] ; $.l[0,2] ; $.l.length() ; $.o.length()
    $.a.length() ; $.length() ; $.l.size()
    $.l[?(@.n > 1)].n ; $.l[?(@.n == 2)] ; $.l[?(@.s == 'x')].n ; $.l[?(@.s != 'x')].n
    $.l[?(@.n >= 2 && @.n < 3)].s ; $.l[?(@.n == 1 || @.o.n == 4)].n ; $.l[?(@.t == true)].s ; $[?(@.n == null)]
    $[?(@.n == 2)] ; $.o[?(@.n == 'z')].n ; $.l[?(@.s > 'x')].n ; $..l[?(@.n > 1)].n
""")
DECIMALS = {"w": "DECIMAL(38, 18)", "m": "DECIMAL(10, 2)", "x": "DECIMAL(38, 10)", "z": "DECIMAL(20, 0)", "i": "INT"}

SUITES = [
    suite(
        "reading_times",
        {"s": "STRING", "p": "STRING"},
        [(text, pattern) for pattern, texts in TIME_TEXTS.items() for text in texts.split("|")],
        listed("TO_TIMESTAMP(s, p) ; TO_TIMESTAMP(s) ; TRY_CAST(s AS TIMESTAMP(3)) ; TRY_CAST(s AS DATE)")
        + each("CASE WHEN p NOT LIKE '%[%' THEN {}(s, p) END", "TO_DATE UNIX_TIMESTAMP")
        + ["TO_TIMESTAMP_LTZ(s, p, 'UTC')"],
        "America/New_York",
    ),
    suite("zones_new_york", ZONED_COLUMNS, ZONED_ROWS, ZONED, "America/New_York"),
    suite(
        "times",
        {"ts": "TIMESTAMP(3)", "t0": "TIMESTAMP(0)", "t6": "TIMESTAMP(6)", "t9": "TIMESTAMP(9)", "tu": "TIMESTAMP"}
        | {"d": "DATE", "other": "TIMESTAMP(3)"},
        [(m, m[:19], m, m, m, m[:10], other) for m, other in zip(MOMENTS, MOMENTS[1:] + MOMENTS[:1], strict=True)],
        [
            *each("DATE_FORMAT(ts, {})", quoted(WRITTEN_PATTERNS)),
            *each("EXTRACT({} FROM ts)", FIELDS),
            *each("{}(ts TO {})", "FLOOR CEIL", UNITS),
            *each("TIMESTAMPADD({}, -13, ts)", UNITS),
            *each("TIMESTAMPDIFF({}, ts, other)", UNITS),
            *each("{}(d)", "DAYOFWEEK DAYOFYEAR WEEK QUARTER"),
            *each("CAST({} AS STRING)", "ts t0 t6 t9 tu d"),
            *each("CAST(CAST(ts AS {}) AS STRING)", "TIMESTAMP(0) TIMESTAMP(1) TIMESTAMP(6) TIMESTAMP TIME TIME(3)"),
            *each(
                "CAST({} AS STRING)",
                listed("""
                    t0 + INTERVAL '1' DAY ; t6 - INTERVAL '1' MONTH ; t0 + INTERVAL '0.5' SECOND ; FLOOR(t6 TO HOUR)
                    COALESCE(t0, t6)
                    CASE WHEN d > DATE '2024-01-01' THEN t0 ELSE ts END ; GREATEST(t0, t0) ; ARRAY[t0]
                    TIMESTAMP '2024-01-02 03:04:05'
                    TIMESTAMP '2024-01-02 03:04:05.60' ; TO_TIMESTAMP(CAST(t0 AS STRING))
                    TIMESTAMPADD(HOUR, 1, t0) ; ROW(t0, t6) ; d + INTERVAL '1' MONTH ; d + INTERVAL '25' HOUR
                """),
            ),
        ],
    ),
    suite(
        "decimals",
        DECIMALS,
        [
            ("12345678901.5", "19.99", "0.1234567891", "12345678901234", 7),
            ("-0.000000123456789012", "-0.05", "123456789012.5", "3", -3),
            ("1.5", "2.50", "-2.5", "-40", 2),
        ],
        [
            *each("{} {} {}", list(DECIMALS), "+ * / %", "w m x z"),
            *each("{}({})", "FLOOR CEIL ROUND ABS SIGN", "w m"),
            *each("{}({}, {})", "ROUND TRUNCATE", "w m i", "1 -1 4"),
            *each("CAST({} AS {})", "w m x", ["STRING", "BIGINT", "DOUBLE", "DECIMAL(20, 1)"]),
            *listed("w * 1.1 ; m * 0.908 ; m / 3 ; i / 2.0 ; COALESCE(w, z) ; COALESCE(m, i) ; m * m * m * m * m"),
        ],
    ),
    suite(
        "numbers",
        {"f": "DOUBLE", "i": "INT"},
        [(0.0, 1), (2.5, -7), (-2.5, 3), (1.005, 255), (1e7, -1), (1.5e-4, 100), (-0.4, 65), (None, None)],
        [
            *each("{}(f)", "ROUND FLOOR CEIL SIGN SQRT LN LOG2 LOG10 EXP ASIN COT TANH DEGREES TRUNCATE"),
            *each("{}(i)", "BIN HEX CHR SIGN ABS"),
            *each("CAST({} AS {})", "f i", ["STRING", "INT", "FLOAT", "DECIMAL(12, 2)"]),
            *listed("""
                ROUND(f, 2) ; TRUNCATE(f, 2) ; POWER(f, i) ; LOG(2, f) ; i / 2
                MOD(i, 4) ; MOD(-9, i) ; f / i ; ATAN2(f, i)
                GREATEST(f, i) ; CAST(i AS BOOLEAN) ; CAST(CAST(f AS FLOAT) AS STRING) ; i IN (1, NULL) ; NULLIF(i, 3)
            """),
        ],
    ),
    suite(
        "strings",
        {"s": "STRING"},
        [(text,) for text in TEXTS],
        [
            *each("{}(s)", "UPPER LOWER INITCAP CHAR_LENGTH REVERSE TRIM LTRIM RTRIM ASCII MD5 TO_BASE64 HEX UNHEX"),
            *each("{}(s)", "IS_ALPHA IS_DIGIT IS_DECIMAL URL_ENCODE URL_DECODE JSON_QUOTE JSON_STRING STR_TO_MAP"),
            *each("SUBSTRING(s, {}{})", "0 2 -2 -20 20", ["", ", 2", ", 0"]),
            *each("{}(s, {})", "LEFT RIGHT REPEAT", "0 2 -1"),
            *each("{}(s, {}, {})", "LPAD RPAD", "0 5 -1", "'xy' ''"),
            *each("{}(s, {})", "INSTR SPLIT STARTSWITH ENDSWITH BTRIM", "',' '' 'y'"),
            *each("LOCATE({}, s, {})", "'l' ''", "0 1 4"),
            *each("SPLIT_INDEX(s, ',', {})", "0 2 -1"),
            *each("OVERLAY(s PLACING 'XY' FROM {})", ["1", "3 FOR 0", "2 FOR 4", "9"]),
            *each("s {} {}", ["LIKE", "SIMILAR TO"], quoted(["_", "%o%", "x_y", "[a-z]+", "%.%"])),
            *each("TRY_CAST(s AS {})", ["INT", "DOUBLE", "BOOLEAN", "DECIMAL(5, 1)", "CHAR(3)", "VARCHAR(3)"]),
            *listed("""
                REPLACE(s, '', '-') ; REPLACE(s, 'l', '') ; TRANSLATE(s, 'lol', 'x') ; CONCAT_WS('-', s, 'z') ; s || 'z'
                s < 'b' ; ELT(2, 'a', s) ; POSITION('y' IN s) ; JSON_OBJECT('k' VALUE s) ; JSON_ARRAY(s, 1) ; s IS JSON
            """),
        ],
    ),
    suite(
        "urls",
        {"u": "STRING"},
        [(url,) for url in URLS],
        [
            *each("PARSE_URL(u, '{}')", "PROTOCOL AUTHORITY USERINFO HOST FILE PATH QUERY REF"),
            *listed("PARSE_URL(u, 'QUERY', 'k') ; URL_ENCODE(u) ; URL_DECODE(u) ; SHA2(u, 224)"),
            "STR_TO_MAP(u, '&', '=')",
        ],
    ),
    suite(
        "casts",
        {"s": "STRING"},
        [(text,) for text in NUMBER_TEXTS],
        each("TRY_CAST(s AS {})", ["TINYINT", "BIGINT", "DOUBLE", "BOOLEAN", "DECIMAL(6, 2)"])
        + listed("IS_DECIMAL(s) ; CAST(TRY_CAST(s AS DOUBLE) AS STRING) ; JSON_STRING(TRY_CAST(s AS DECIMAL(6, 2)))"),
    ),
    suite(
        "logic",
        {"i": "INT", "b": "BOOLEAN", "m": "DECIMAL(6, 2)", "ts": "TIMESTAMP(3)", "s": "STRING"},
        [(1, True, "1.50", "2024-01-31 10:00:00.5", "a "), (7, False, "-20", "2024-03-01 00:00:00", "a"), (None,) * 5],
        listed("""
            i BETWEEN SYMMETRIC 5 AND 0 ; i NOT IN (1, 2) ; b IS NOT TRUE ; b OR i > 3 ; b AND i > 3 ; LEAST(i, m)
            IF(b, i, m) ; IFNULL(m, 0) ; CAST(b AS STRING) ; CAST(b AS INT) ; s = 'a' ; CAST(COALESCE(m, i) AS STRING)
            CASE WHEN b THEN 'x' ELSE 'long' END ; CAST(i / 3.0 AS STRING)
            CAST(i * 1e0 AS STRING) ; CAST(-m AS STRING)
            JSON_STRING(ts) ; JSON_STRING(m) ; JSON_OBJECT('t' VALUE CAST(ts AS DATE), 'b' VALUE b) ; JSON_ARRAY(m, i)
            CAST(ROW(i, s) AS STRING) ; CONCAT_WS(s, 'x', 'y')
            ts + i * INTERVAL '1' MONTH ; ts > '2024-02-01 00:00:00'
            DATE_FORMAT(CAST(ts AS STRING), 'yyyy/MM/dd HH') ; TO_DATE(CAST(ts AS STRING)) ; TO_TIMESTAMP_LTZ(m, 0)
            (ts, INTERVAL '30' DAY) OVERLAPS (TIMESTAMP '2024-03-01 00:00:00', INTERVAL '1' DAY) ; ENCODE(s, 'UTF-8')
            CAST(INTERVAL '1 02:03:04' DAY TO SECOND AS STRING) ; CAST(INTERVAL '14' MONTH AS STRING) ; POWER(m, 2)
        """),
    ),
    suite(
        "regexes",
        {"s": "STRING", "p": "STRING"},
        list(product(REGEX_TEXTS, REGEXES)),
        listed("""
            REGEXP(s, p) ; REGEXP_EXTRACT(s, p, 0) ; REGEXP_REPLACE(s, p, '<$1>')
            REGEXP_COUNT(s, p) ; REGEXP_INSTR(s, p)
            REGEXP_EXTRACT_ALL(s, p, 0) ; CASE WHEN p LIKE '%)%' THEN REGEXP_EXTRACT(s, p, 1) END
        """),
    ),
    suite(
        "json",
        {"j": "STRING"},
        [(text,) for text in JSON_TEXTS],
        [
            *each("{}(j, {})", "JSON_VALUE JSON_QUERY JSON_EXISTS", quoted(JSON_PATHS)),
            *each("JSON_QUERY(j, {})", quoted(["$..[?(@.n > 1)]", "$.o..n", "$['a','z']", "lax $.x[*]", "$.l[:-1]"])),
            *each("JSON_QUERY(j, 'lax {}' WITH {} ARRAY WRAPPER)", "$.a $.o $.l[*].n", "CONDITIONAL UNCONDITIONAL"),
            *each("JSON_VALUE(j, '{} $.a' DEFAULT 'e' ON EMPTY DEFAULT 'x' ON ERROR)", "lax strict"),
        ],
    ),
    suite(
        "collections",
        {"a": "ARRAY<INT>", "b": "ARRAY<INT>", "m": "MAP<STRING, INT>"},
        [([3, 1, None, 3], [3, None], {"k": 1}), ([], [1], {}), ([2, 2, 5], [2], {"k": None}), (None, [], None)],
        [
            *each("{}(a)", "CARDINALITY ARRAY_DISTINCT ARRAY_REVERSE ARRAY_SORT ARRAY_MAX ARRAY_MIN JSON_STRING"),
            *each("{}(a, b)", "ARRAY_UNION ARRAY_EXCEPT ARRAY_INTERSECT ARRAY_CONCAT"),
            *each("{}(a, {})", "ARRAY_CONTAINS ARRAY_POSITION ARRAY_REMOVE ARRAY_APPEND ARRAY_PREPEND", "3 b[2]"),
            *each("ARRAY_SLICE(a, {})", ["2", "0, 2", "-2", "2, -2", "3, 2", "-9, 9", "1, 0"]),
            *each("{}(m)", "MAP_KEYS MAP_VALUES MAP_ENTRIES CARDINALITY JSON_STRING"),
            *listed("a[2] ; m['k'] ; CAST(a AS STRING) ; CAST(m AS STRING) ; ARRAY_SORT(a, FALSE) ; a = b"),
        ],
    ),
]
