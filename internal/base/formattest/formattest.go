// Package formattest holds a package to the formats that releases have stored and sent.
//
// The package's testdata has a file for each release, formatsN.txt, with what that release added or changed. A line
// is a name, a space and a sample in JSON. That release's own types wrote it, with a value in every field.
// A released line is never edited. A new field or constant gets a line in the next release's file.
package formattest

import (
	"encoding/json"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"strings"
	"testing"
)

// Check compares the samples with what each name stands for today. A pointer stands for its type, which must read each
// sample and write it back whole, and may have no field that is in none. Anything else must be equal to its samples.
func Check(t *testing.T, formats map[string]any) {
	t.Helper()
	sampled := map[string]bool{}
	files, _ := filepath.Glob("testdata/formats*.txt") // The pattern is valid.
	for _, file := range files {
		text, err := os.ReadFile(file)
		if err != nil {
			t.Fatal(err)
		}
		for line := range strings.Lines(string(text)) {
			if name, sample, _ := strings.Cut(line, " "); name != "#" {
				sampled[name] = true
				if err := compare(formats[name], []byte(sample), sampled); err != nil {
					t.Errorf("%s: %s: %v", file, name, err)
				}
			}
		}
	}
	for _, name := range slices.Sorted(maps.Keys(formats)) {
		if _, known := sampled[name]; !known {
			t.Errorf("%s has no sample", name)
		}
	}
	for _, field := range slices.Sorted(maps.Keys(sampled)) {
		if !sampled[field] {
			t.Errorf("no sample has a value for %s", field)
		}
	}
}

func compare(format any, sample []byte, sampled map[string]bool) error {
	if value := reflect.ValueOf(format); value.Kind() == reflect.Pointer {
		value = reflect.New(value.Type().Elem())
		format = value.Interface()
		if err := json.Unmarshal(sample, format); err != nil {
			return err
		}
		noteFields(value, sampled)
	}
	written, err := json.Marshal(format)
	if err != nil {
		return err
	}
	var was, now any
	if err := json.Unmarshal(sample, &was); err != nil {
		return err
	}
	_ = json.Unmarshal(written, &now) // It has just been encoded.
	return difference("", was, now)
}

// difference returns the first part of was that now lacks. Only an object may have grown.
func difference(path string, was, now any) error {
	switch was := was.(type) {
	case map[string]any:
		fields, _ := now.(map[string]any)
		for _, name := range slices.Sorted(maps.Keys(was)) {
			if err := difference(path+"."+name, was[name], fields[name]); err != nil {
				return err
			}
		}
		return nil
	case []any:
		if items, _ := now.([]any); len(items) == len(was) {
			for i := range was {
				if err := difference(fmt.Sprintf("%s[%d]", path, i), was[i], items[i]); err != nil {
					return err
				}
			}
			return nil
		}
	}
	if !reflect.DeepEqual(was, now) {
		return fmt.Errorf("%s was %v, and is now %v", strings.TrimSpace("the value "+path), was, now)
	}
	return nil
}

// noteFields lists the fields of Wherry's own types in a value, as true once they have been seen set.
func noteFields(v reflect.Value, set map[string]bool) {
	switch v.Kind() {
	case reflect.Pointer:
		noteFields(v.Elem(), set)
	case reflect.Slice, reflect.Array, reflect.Map:
		for _, item := range v.Seq2() {
			noteFields(item, set)
		}
	case reflect.Struct:
		if !strings.Contains(v.Type().PkgPath(), "/wherry/") {
			return
		}
		for field, value := range v.Fields() {
			if field.IsExported() && field.Tag.Get("json") != "-" {
				name := v.Type().String() + "." + field.Name
				set[name] = set[name] || !value.IsZero()
				noteFields(value, set)
			}
		}
	}
}
