// Classifies images with an exported model, in a browser or in Node.js.

/**
 * Returns a function that classifies 8-bit RGB pixels of any size.
 *
 * @param ort The `onnxruntime-web` module, or its `/webgpu` build.
 * @param record The content of export.json.
 * @param model The URL or the bytes of the model file.
 * @param sessionOptions Such as `{ executionProviders: ["webgpu"] }`.
 */
export async function createClassifier(ort, record, model, sessionOptions = {}) {
  const session = await ort.InferenceSession.create(model, sessionOptions);
  const { class_names: classNames, rule } = record;

  return async function classify({ data, width, height }) {
    const outputs = await session.run({ image: new ort.Tensor("uint8", data, [height, width, 3]) });
    const probabilities = outputs.probabilities.data;
    const probability = Math.max(...probabilities);
    let reason = ""; // why the model abstains, if it does
    if (rule && rule.max_distance !== null && outputs.distance.data[0] > rule.max_distance) {
      reason = "out of distribution";
    } else if (rule && probability < rule.min_confidence) {
      reason = "low confidence";
    }
    return { label: classNames[probabilities.indexOf(probability)], probability, reason };
  };
}

/** Returns the EXIF-oriented sRGB pixels of a `File`, a `Blob`, or an image or video element. For browsers only. */
export async function decodeImage(source) {
  const bitmap = await createImageBitmap(source);
  const { width, height } = bitmap;
  const context = new OffscreenCanvas(width, height).getContext("2d");
  context.fillStyle = "white"; // as in training, where an image is transparent
  context.fillRect(0, 0, width, height);
  context.drawImage(bitmap, 0, 0);
  bitmap.close();
  const rgba = context.getImageData(0, 0, width, height).data;
  const data = new Uint8Array(3 * width * height);
  for (let pixel = 0; pixel < width * height; pixel++) {
    for (let channel = 0; channel < 3; channel++) data[3 * pixel + channel] = rgba[4 * pixel + channel];
  }
  return { data, width, height };
}
