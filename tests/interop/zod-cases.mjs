// Prints zod's JSON Schema for each case, and whether zod accepts each value. Usage: node zod-cases.mjs
import { z } from "zod";

const patterns = [
  /^[\w-.]+$/, /^[.-\w]+$/, /^[^\s-_]+$/, /^\w+$/, /^\W+$/, /^\D$/, /^\S+$/, /^a{$/, /^{a}]$/, /^[[\]]+$/, /^[a&&b~~]+$/,
  /^[+--]+$/, /^[^]$/, /^.{2}$/, /^.$/u, /^\p{L}+$/u, /^[\ud83d][\ude00-\ude4f]$/, /^\u{1f600}$/u, /^\<\@\e\>$/, /\ba\b/,
  /^(?!-)\w+\b/, /^(?<a>.)\k<a>$/, /^(?=.*\d).{2,}$/, /^\cJ\0?$/, /^[\b]$/,
];
const texts = [
  "a", "a-b.c", "Müller", "ü", "üaü", "٣", "a{", "{a}]", "[]", "a&~", "+,-", "\n", "😀", "<@e>", "aa", "a b", "\b", "\u0085",
  `${"a".repeat(3000)}1`,
];
const cases = [
  ...patterns.map((pattern) => [z.string().regex(pattern), texts]),
  [z.url(), ["https://de.wikipedia.org/wiki/Müller", "https://example.com/a b|{c}"]],
  [z.email(), ["ann+tag@example.com", "ann..b@example.com"]],
  [z.base64(), ["YR==", "YQ==", "!"]],
  [z.iso.datetime({ local: true }), ["2026-01-02T03:04:05"]],
  [z.emoji(), ["😀", "a"]],
  [z.number().multipleOf(0.1), [0.1 + 0.2, 0.35, 123456789.1]],
  [z.looseRecord(z.string().regex(/^[\w-.]+$/), z.number()), [{ "a-b": 1 }, { "a-b": "1" }]],
];
const report = cases.flatMap(([type, values]) =>
  ["draft-7", "draft-2020-12"].map((target) => ({
    schema: z.toJSONSchema(z.object({ value: type }), { target, io: "input" }),
    results: values.map((value) => [value, type.safeParse(value).success]),
  })),
);
console.log(JSON.stringify(report));
