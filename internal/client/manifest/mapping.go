package manifest

import (
	"errors"
	"fmt"
	"io"
	"os"
)

// ReadMapping returns the fields of a file that holds one YAML mapping, and no object.
func ReadMapping(name string) (map[string]any, error) {
	f, err := os.Open(name)
	if err != nil {
		return nil, err
	}
	defer f.Close()
	data, err := io.ReadAll(io.LimitReader(f, MaxBytes))
	if err != nil {
		return nil, err
	}
	r := &reader{file: name, size: len(data)}
	fields := map[string]any{}
	for _, document := range r.documents(r.text(data)) {
		switch value := r.value(document, nil, "").(type) {
		case nil:
		case map[string]any:
			fields = value
		default:
			return nil, fmt.Errorf("%s: it must hold fields, each a name with a colon", name)
		}
	}
	return fields, errors.Join(r.problems...)
}
