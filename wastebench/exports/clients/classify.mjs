// Classifies images with the model in this directory: `node classify.mjs IMAGE...`.

import { readFile } from "node:fs/promises";
import { join } from "node:path";
import { parseArgs } from "node:util";
import * as ort from "onnxruntime-web";
import sharp from "sharp";
import { createClassifier } from "./classifier.mjs";

const { values, positionals: files } = parseArgs({ options: { model: { type: "string" } }, allowPositionals: true });
const record = JSON.parse(await readFile(join(import.meta.dirname, "export.json"), "utf8"));
const model = await readFile(join(import.meta.dirname, values.model ?? record.selected));
const classify = await createClassifier(ort, record, model);

for (const file of files) {
  const image = sharp(file).autoOrient().flatten({ background: "white" }).toColourspace("srgb");
  const { data, info } = await image.raw().toBuffer({ resolveWithObject: true });
  const { label, probability, reason } = await classify({ data, width: info.width, height: info.height });
  const columns = [reason ? "unsure" : label, `${(100 * probability).toFixed(1)}%`, file];
  console.log([...columns, ...(record.rule ? [reason] : [])].join("\t"));
}
