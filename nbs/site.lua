-- A pandoc filter for the site.
local PIPELINES = { music = true, strokes = true, text = true, qa = true, rendered = true, detection = true }
local page = pandoc.path.make_relative(quarto.doc.input_file, quarto.project.directory)

-- Takes out those of nbdev's automatic links that would lead nowhere, or to a namesake.
function Link(link)
  if link.target:match("^/blob/") then -- The site shows the source itself, and names no repository
    return {}
  end
  local pipeline, is_name = link.target:match("^/+api/(%a+)/"), link.content[1].t == "Code"
  local is_foreign = PIPELINES[pipeline] and page:find("/") and not page:find("/" .. pipeline .. "[/.]")
  if link.target:find("#_") or (is_name and is_foreign) then
    return link.content
  end
end

-- Folds the imports of a source page, which then opens with its prose.
local title = "Imports"
function CodeBlock(block)
  if page:find("^api/") and (block.text:find("^import ") or block.text:find("^from %S+ import ")) then
    local start = pandoc.RawBlock("html", "<details><summary>" .. title .. "</summary>")
    title = "More imports"
    return { start, block, pandoc.RawBlock("html", "</details>") }
  end
end

-- The reference is the output of one cell, and pandoc lists no heading within a cell in the table of contents.
function Div(div)
  if page == "reference.ipynb" and div.classes:includes("cell") then
    return div.content
  end
end
