-- Quarto gives any page with an HTML output two scripts from a CDN. Ours are plain tables, which need neither.
function Meta(meta)
  local function without_remote_scripts(block)
    block.text = block.text:gsub('<script src="https://.-</script>', ""):gsub("<script[^>]*>define%('jquery'.-</script>", "")
    return block
  end
  return pandoc.Pandoc({}, meta):walk({ RawBlock = without_remote_scripts }).meta
end
