package ownership

import (
	"bytes"
	"slices"
	"strings"
)

// fieldSet is a set of paths as a tree, the shape that metav1.FieldsV1 has in JSON.
// Children are in order of key.
type fieldSet struct {
	key      string
	member   bool
	children []fieldSet
}

func (s *fieldSet) empty() bool { return !s.member && len(s.children) == 0 }

// parseFieldSet reads the compact JSON that the server writes, and no other.
func parseFieldSet(raw []byte) (s fieldSet, ok bool) {
	if bytes.Contains(raw, []byte(`\u`)) {
		return s, false
	}
	rest, ok := s.parse(string(raw))
	s.member = false
	return s, ok && rest == ""
}

func (s *fieldSet) parse(text string) (rest string, ok bool) {
	if rest, ok := strings.CutPrefix(text, "{}"); ok {
		s.member = true
		return rest, true
	}
	for opening := `{"`; !strings.HasPrefix(text, "}") || opening == `{"`; opening = `,"` {
		text, ok = strings.CutPrefix(text, opening)
		if !ok {
			return "", false
		}
		end := 0
		for ; end < len(text) && text[end] != '"'; end++ {
			if text[end] == '\\' {
				end++
			}
		}
		if end >= len(text) || !strings.HasPrefix(text[end:], `":`) {
			return "", false
		}
		child := fieldSet{key: text[:end]}
		text, ok = child.parse(text[end+2:])
		if !ok {
			return "", false
		}
		if child.key == "." {
			s.member = true
		} else {
			s.children = append(s.children, child)
		}
	}
	slices.SortFunc(s.children, func(a, b fieldSet) int { return strings.Compare(a.key, b.key) })
	return text[1:], true
}

func (s *fieldSet) appendTo(raw []byte) []byte {
	if len(s.children) == 0 {
		return append(raw, "{}"...)
	}
	raw = append(raw, '{')
	if s.member {
		raw = append(raw, `".":{},`...)
	}
	for i := range s.children {
		raw = append(append(append(raw, '"'), s.children[i].key...), `":`...)
		raw = append(s.children[i].appendTo(raw), ',')
	}
	raw[len(raw)-1] = '}'
	return raw
}

func (s *fieldSet) equal(o fieldSet) bool {
	return s.key == o.key && s.member == o.member &&
		slices.EqualFunc(s.children, o.children, func(a, b fieldSet) bool { return a.equal(b) })
}

// follow brings the set up to date with a write: it loses every path that changed,
// except that the writer's own set gains those that were set. It reports whether
// the set differs, and whether it gained. Children may be shared, so those that differ are copied.
func (s *fieldSet) follow(c *change, writer bool) (differs, gained bool) {
	if c.set || c.removed {
		gained = writer && c.set
		differs, s.member = s.member != gained, gained
	}
	var merged []fieldSet // nil until a child differs, and then the result for old[:done]
	old, at, done := s.children, 0, 0
	for i := range c.children {
		child := fieldSet{key: c.children[i].key}
		for at < len(old) && old[at].key < child.key {
			at++
		}
		before := at
		if at < len(old) && old[at].key == child.key {
			child, at = old[at], at+1
		} else if !writer {
			continue
		}
		childDiffers, childGained := child.follow(&c.children[i], writer)
		gained = gained || childGained
		if !childDiffers {
			continue
		}
		if merged == nil {
			merged = make([]fieldSet, 0, len(old)+len(c.children)-i)
		}
		merged, done = append(merged, old[done:before]...), at
		if !child.empty() {
			merged = append(merged, child)
		}
	}
	if merged != nil {
		s.children, differs = append(merged, old[done:]...), true
	}
	return differs, gained
}
