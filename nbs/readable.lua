-- Outputs and formulas that a phone, a screen reader and the search can all read.

local PIXELS_AN_INCH = 65  -- at which Matplotlib's 10-point text is 9 pixels high

-- A narrow screen shrinks a figure only while its text stays legible; a wider one scrolls in its own box.
-- A cell describes its figure with `#| fig-alt: "..."`, and a picture in the prose with its caption.
local function figure(image)
  local size = pandoc.image.size(select(2, pandoc.mediabag.fetch(image.src)))
  image.attributes.style = ("--legible: %.0fpx"):format(math.min(size.width, PIXELS_AN_INCH * size.width / size.dpi_horz))
  image.attributes["fig-alt"] = image.attributes["fig-alt"] or pandoc.utils.stringify(image.caption)
  return image
end

-- Pandoc keeps each formula's TeX inside its MathML, and the search would show both.
local function formula(math)
  local html = pandoc.write(pandoc.Pandoc({ pandoc.Plain(math) }), "html", { html_math_method = "mathml" })
  return pandoc.RawInline("html", (html:gsub("<annotation.-</annotation>", ""):gsub("%s+$", "")))
end

-- A widget needs a kernel, and all that a stored notebook keeps of one is its repr.
local function output(div)
  local text = div.classes:includes("cell-output-display") and div.content[1] and div.content[1].text
  if text and text:match("^%w+%(children=") then return {} end
end

return { { Image = figure, Math = formula, Div = output } }
