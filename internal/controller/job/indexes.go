package job

import (
	"iter"
	"slices"
	"sort"
	"strconv"
	"strings"
)

// indexes is a set of completion indexes, as ascending spans that do not touch.
type indexes []span

type span struct{ first, last int }

// parseIndexes reads a list such as "1,3-5", and keeps what is legible, in order and below limit.
func parseIndexes(text string, limit int) (set indexes) {
	for part := range strings.SplitSeq(text, ",") {
		from, to, isRange := strings.Cut(part, "-")
		if !isRange {
			to = from
		}
		first, errFirst := strconv.Atoi(from)
		last, errLast := strconv.Atoi(to)
		last = min(last, limit-1)
		switch n := len(set); {
		case errFirst != nil || errLast != nil || first > last || n > 0 && first <= set[n-1].last:
		case n > 0 && first == set[n-1].last+1:
			set[n-1].last = last
		default:
			set = append(set, span{first, last})
		}
	}
	return set
}

func (set indexes) String() string {
	parts := make([]string, len(set))
	for i, s := range set {
		parts[i] = strconv.Itoa(s.first)
		switch s.last - s.first {
		case 0:
		case 1:
			parts[i] += "," + strconv.Itoa(s.last)
		default:
			parts[i] += "-" + strconv.Itoa(s.last)
		}
	}
	return strings.Join(parts, ",")
}

// search returns the first span that ends at or after index.
func (set indexes) search(index int) int {
	return sort.Search(len(set), func(i int) bool { return set[i].last >= index })
}

func (set indexes) has(index int) bool {
	i := set.search(index)
	return i < len(set) && set[i].first <= index
}

// with adds an index, reusing the set's memory.
func (set indexes) with(index int) indexes {
	joined, from := span{index, index}, set.search(index-1)
	to := from
	for ; to < len(set) && set[to].first <= index+1; to++ {
		joined = span{min(joined.first, set[to].first), max(joined.last, set[to].last)}
	}
	return slices.Replace(set, from, to, joined)
}

func (set indexes) count() (n int) {
	for _, s := range set {
		n += s.last - s.first + 1
	}
	return n
}

// shared counts the indexes that are in both sets.
func (set indexes) shared(other indexes) (n int) {
	for _, a := range set {
		for i := other.search(a.first); i < len(other) && other[i].first <= a.last; i++ {
			n += min(a.last, other[i].last) - max(a.first, other[i].first) + 1
		}
	}
	return n
}

// gaps yields the indexes below limit that are not in the set, in order.
func (set indexes) gaps(limit int) iter.Seq[int] {
	return func(yield func(int) bool) {
		for index, next := 0, 0; index < limit; index++ {
			if next < len(set) && index == set[next].first {
				index, next = set[next].last, next+1
			} else if !yield(index) {
				return
			}
		}
	}
}
