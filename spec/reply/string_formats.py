"""The string formats that llguidance knows in JSON. These patterns match only valid strings, but not all of them."""

MONTH_DAY = r"(0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31"
DATE = rf"([12]\d{{3}}-({MONTH_DAY})|(19|20)(0[48]|[2468][048]|[13579][26])-02-29|2000-02-29)"
TIME = r"([01]\d|2[0-3]):[0-5]\d:[0-5]\d(\.\d{1,9})?(Z|[+-]([01]\d|2[0-3]):[0-5]\d)"
HOST, BYTE = r"[a-zA-Z\d]+(-[a-zA-Z\d]+)*(\.[a-zA-Z\d]+(-[a-zA-Z\d]+)*)*", r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
HEX, CLOCK = r"[\da-fA-F]", r"T(\d+H(\d+M(\d+S)?)?|\d+M(\d+S)?|\d+S)"
QUAD = f"{HEX}{{1,4}}"
IN_URI = rf"([\w.~!$&'()*+,;=:@/?-]|%{HEX}{{2}})*"
FORMATS = {
    "date": DATE,
    "time": TIME,
    "date-time": f"{DATE}T{TIME}",
    "duration": rf"P(\d+W|{CLOCK}|(\d+Y(\d+M(\d+D)?)?|\d+M(\d+D)?|\d+D)({CLOCK})?)",
    "email": rf"[\w+-]+(\.[\w+-]+)*@{HOST}\.[a-zA-Z]{{2,}}",
    "hostname": HOST,
    "ipv4": rf"{BYTE}(\.{BYTE}){{3}}",
    "ipv6": rf"{QUAD}(:{QUAD}){{7}}|({QUAD}(:{QUAD}){{0,3}})?::({QUAD}(:{QUAD}){{0,2}})?",
    "uuid": rf"{HEX}{{8}}(-{HEX}{{4}}){{3}}-{HEX}{{12}}",
    "uri": rf"[a-zA-Z][a-zA-Z\d+.-]*:{IN_URI}(#{IN_URI})?",
}
