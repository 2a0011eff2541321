"use strict";

const PRINT_SCALE = 300 / 96; // 300 dpi, relative to the 96 dpi of CSS pixels

/** Decompress `image`. Figures after the first few models' are gzipped, so that more of them fit. */
async function decompressImage(image) {
  const bytes = Uint8Array.from(atob(image.dataset.gzip), (c) => c.charCodeAt(0));
  delete image.dataset.gzip;
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"));
  image.src = "data:image/svg+xml," + encodeURIComponent(await new Response(stream).text());
}

/** Return a copy of the overlay with the highlighted line, with its styles as attributes. */
function copyHighlightedLine(line) {
  const overlay = line.ownerSVGElement.cloneNode();
  for (const shape of [line.ownerSVGElement.querySelector("rect"), line]) {
    const copy = shape.cloneNode();
    const style = getComputedStyle(shape);
    for (const name of ["fill", "opacity", "stroke", "stroke-width", "stroke-linejoin"]) {
      copy.setAttribute(name, style.getPropertyValue(name));
    }
    overlay.append(copy);
  }
  return overlay;
}

/** Return the SVG of a figure as it is shown, with the highlighted line and its model's name. */
async function buildSvg(figure) {
  const blob = await (await fetch(figure.querySelector("img").src)).blob();
  const line = figure.querySelector(".highlighted");
  if (!line) return blob;
  const root = new DOMParser().parseFromString(await blob.text(), "image/svg+xml").documentElement;
  const overlay = copyHighlightedLine(line);
  const name = line.closest(".overlay").dataset.model;
  const label = Object.assign(document.createElementNS(root.namespaceURI, "text"), { textContent: name });
  const fontSize = Math.min(40, 1600 / name.length);
  const attributes = { x: 30, y: 970, "font-size": fontSize, "font-family": "sans-serif", "font-weight": "bold" };
  for (const [key, value] of Object.entries(attributes)) label.setAttribute(key, value);
  label.setAttribute("fill", getComputedStyle(line).stroke);
  overlay.append(label);
  root.append(overlay);
  return new Blob([new XMLSerializer().serializeToString(root)], { type: "image/svg+xml" });
}

async function savePng(name, svg) {
  const image = Object.assign(new Image(), { src: "data:image/svg+xml," + encodeURIComponent(await svg.text()) });
  await image.decode();
  const canvas = document.createElement("canvas");
  canvas.width = PRINT_SCALE * image.naturalWidth;
  canvas.height = PRINT_SCALE * image.naturalHeight;
  canvas.getContext("2d").drawImage(image, 0, 0, canvas.width, canvas.height);
  canvas.toBlob((blob) => downloadBlob(`${name}.png`, blob));
}

function initFigure(figure) {
  const name = figure.dataset.name;
  const svgButton = createButton("Save SVG", async () => downloadBlob(`${name}.svg`, await buildSvg(figure)));
  const pngButton = createButton("Save PNG", async () => savePng(name, await buildSvg(figure)));
  figure.append(createToolbar(svgButton, pngButton));
}

/** Highlight a model's line on every comparison plot while its button is hovered or pressed. */
function initModelSelector(selector) {
  const buttons = [...selector.querySelectorAll("button")];
  const findPressedButton = () => buttons.find((button) => button.ariaPressed === "true");
  function highlightModel(button) {
    for (const overlay of selector.parentElement.querySelectorAll(".overlay")) {
      overlay.style.cssText = button?.style.cssText ?? "";
      overlay.dataset.model = button?.textContent ?? "";
      overlay.querySelectorAll("polyline").forEach((line, i) => line.classList.toggle("highlighted", buttons[i] === button));
    }
  }
  for (const button of buttons) {
    button.addEventListener("mouseenter", () => highlightModel(button));
    button.addEventListener("mouseleave", () => highlightModel(findPressedButton()));
    button.addEventListener("click", () => {
      const wasPressed = button === findPressedButton();
      for (const sibling of buttons) sibling.ariaPressed = sibling === button && !wasPressed;
      highlightModel(findPressedButton());
    });
  }
  selector.hidden = false;
}

document.querySelectorAll("figure[data-name]").forEach(initFigure);
document.querySelectorAll(".model-selector").forEach(initModelSelector);
for (const panel of document.querySelectorAll("#figures .panel")) {
  panel.addEventListener("toggle", () => panel.querySelectorAll("[data-gzip]").forEach(decompressImage));
}
