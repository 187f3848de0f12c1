package history

import (
	"compress/gzip"
	"encoding/json"
	"errors"
	"io"
)

// maxCheckpointBytes is well over what maxSeries take as text.
const maxCheckpointBytes = 256 << 20

// Save writes a checkpoint: gzipped lines of JSON, the head and then each series.
// It is stored data, so fields may be added but never change their meaning.
func (h *History) Save(w io.Writer) error {
	packed, _ := gzip.NewWriterLevel(w, gzip.HuffmanOnly) // The level exists.
	lines := json.NewEncoder(packed)
	err := lines.Encode(h.head)
	for _, s := range h.series {
		if err == nil {
			err = lines.Encode(s)
		}
	}
	return errors.Join(err, packed.Close())
}

// Load fills an empty history from a checkpoint. If that is damaged, the series before the damage are kept.
func (h *History) Load(r io.Reader) error {
	unpacked, err := gzip.NewReader(r)
	if err != nil {
		return err
	}
	lines := json.NewDecoder(io.LimitReader(unpacked, maxCheckpointBytes))
	if err := lines.Decode(&h.head); err != nil {
		return err
	}
	for len(h.series) < maxSeries {
		s := &series{}
		if err := lines.Decode(s); errors.Is(err, io.EOF) {
			break
		} else if err != nil {
			return err
		}
		h.put(s)
	}
	return nil
}
