/** Has the official parser judge a document. Arguments: the document, and its number of operations. */

import assert from "node:assert/strict";
import { Parser } from "@asyncapi/parser";

const [text = "", operations] = process.argv.slice(2);
const { document, diagnostics } = await new Parser().parse(text);
// Errors and warnings. The rest are hints, such as that a later version exists.
assert.deepEqual(
  diagnostics.filter(({ severity }) => severity <= 1),
  [],
);
assert.equal(document?.operations().length, Number(operations));

const broken = await new Parser().parse(text.replace('"receive"', '"listen"'));
assert.equal(broken.document, undefined, "the parser accepts anything");
