-- A page shows each public name beside its explanation. Imports and private helpers fold into one line.

-- The top-level statements of some Python: each starts at the margin, after a blank line and outside a string.
local function statements(code)
  local found, in_string, after_blank = pandoc.List(), false, true
  for line in (code .. "\n"):gmatch("(.-)\n") do
    if #found == 0 or after_blank and not in_string and line:match("^%S") then
      found:insert(line)
    else
      found[#found] = found[#found] .. "\n" .. line
    end
    in_string, after_blank = in_string ~= (select(2, line:gsub('"""', "")) % 2 == 1), line == ""
  end
  return found
end

local function private_name(statement)
  local text = statement:gsub("^@.-\n(%a)", "%1")  -- less any decorators
  return text:match("^def (_[%w_]+)") or text:match("^class (_[%w_]+)") or text:match("^(_%u[%u_]*) =")
end

local function is_import(statement)
  return statement:match("^import ") or statement:match("^from %S+ import ") or statement:match("^if TYPE_CHECKING")
end

function CodeBlock(block)
  local in_tutorial = quarto.doc.input_file:match("00_tutorials")  -- whose readers copy the imports too
  if in_tutorial or not block.classes:includes("cell-code") or block.attributes["code-fold"] then return end
  local runs = pandoc.List()
  for _, statement in ipairs(statements(block.text)) do
    local name = private_name(statement)
    local kind = name and "private" or is_import(statement) and "imports" or "public"
    if #runs == 0 or runs[#runs].kind ~= kind then runs:insert({ kind = kind, code = {}, names = {} }) end
    table.insert(runs[#runs].code, statement)
    table.insert(runs[#runs].names, name and "`" .. name .. "`")
  end
  return runs:map(function(run)
    local part = block:clone()
    part.text = table.concat(run.code, "\n"):gsub("%s+$", "")
    if run.kind == "private" or run.kind == "imports" and (#runs == 1 or part.text:match("\n")) then
      part.attributes["code-fold"] = "true"
      part.attributes["code-summary"] = run.kind == "imports" and "Imports" or "Private: " .. table.concat(run.names, ", ")
    end
    return part
  end)
end
