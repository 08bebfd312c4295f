// Shows where a model found things, in the text or the image that it was sent.

import { fill, html, svg } from "./dom.js";

// The characters that are shown on each side of a mark.
const MARGIN = 120;

/** Each span is `[start, end]`, in code points and in order. */
export function markedText(text, spans) {
  const letters = [...text];
  const marks = spans.filter(([start, end]) => start < end);
  function between(start, end) {
    const parts = [letters.slice(start, start + MARGIN), [" … "], letters.slice(end - MARGIN, end)];
    return (end - start > 2 * MARGIN ? parts.flat() : letters.slice(start, end)).join("");
  }
  const parts = marks.map(([start, end], place) => [
    between(marks[place - 1]?.[1] ?? 0, start),
    html("mark", {}, letters.slice(start, end).join("")),
  ]);
  return marks.length > 0 && html("p", { class: "text" }, parts, between(marks.at(-1)[1], letters.length));
}

/** `file` is an image in base64. Each finding is `[label, [left, top, right, bottom]]`, in its pixels. */
export function boxedImage(file, findings) {
  const figure = html("figure", { class: "boxed" });
  // A browser tells an image's format from its bytes.
  const image = html("img", { src: `data:image/png;base64,${file}`, alt: "The image, with its boxes", onload: draw });
  function draw() {
    const { naturalWidth: width, naturalHeight: height } = image;
    const box = ([, [left, top, right, bottom]]) =>
      svg("rect", { x: left, y: top, width: right - left, height: bottom - top });
    const name = ([label, [left, top]]) => html("span", { "--left": left / width, "--top": top / height }, label);
    const boxes = svg("svg", { viewBox: `0 0 ${width} ${height}`, "aria-hidden": "true" }, findings.map(box));
    fill(figure, image, boxes, findings.map(name));
  }
  return figure;
}
