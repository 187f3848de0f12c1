package api

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"mime"
	"net/http"
	"regexp"
	"strings"

	yamlv3 "go.yaml.in/yaml/v3"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	kjson "sigs.k8s.io/json"
	"sigs.k8s.io/yaml"

	"github.com/wherry-k8s/wherry/internal/base/weight"
	"github.com/wherry-k8s/wherry/internal/kinds"
)

// Decode reads the request's body into obj, which is of kind gvk.
func (c *Call) Decode(gvk schema.GroupVersionKind, obj runtime.Object) error {
	body, err := c.readBody()
	if err != nil {
		return err
	}
	strictErrs, err := c.unmarshal(body, obj)
	if err == nil {
		if err := checkKind(gvk, obj); err != nil {
			return err
		}
		err = c.pruneAndValidateFields(obj, strictErrs)
	}
	if err != nil && !isStatus(err) {
		return apierrors.NewBadRequest(fmt.Sprintf("%s in version %q cannot be handled as a %s: %s",
			gvk.Kind, gvk.Version, gvk.Kind, c.describe(err)))
	}
	return err
}

func isStatus(err error) bool {
	var status apierrors.APIStatus
	return errors.As(err, &status)
}

func (c *Call) contentType() string {
	media, _, _ := mime.ParseMediaType(c.Request.Header.Get("Content-Type"))
	return media
}

// unmarshal decodes a body by its content type. Strict errors are unknown and repeated fields.
func (c *Call) unmarshal(body []byte, obj runtime.Object) (strictErrs []error, err error) {
	switch media := c.contentType(); media {
	case mediaJSON, "":
		return unmarshalJSON(body, obj, c.admit)
	case mediaYAML:
		return unmarshalYAML(body, obj, c.admit)
	case mediaProtobuf:
		if m, ok := obj.(message); ok {
			return nil, unmarshalProtobuf(body, obj, m, c.admit)
		}
	}
	return nil, errMediaType(mediaJSON, mediaYAML, mediaProtobuf)
}

func errMediaType(accepted ...string) error {
	return statusError(http.StatusUnsupportedMediaType, metav1.StatusReasonUnsupportedMediaType,
		"the body of the request was in an unknown format - accepted media types include: "+strings.Join(accepted, ", "))
}

// An admitter is asked before a document is parsed. See Call.admit.
type admitter func(weight.Weight) error

func unmarshalJSON(data []byte, obj runtime.Object, admit admitter) (strictErrs []error, err error) {
	if err := admit(weight.JSON(data)); err != nil {
		return nil, err
	}
	if u, ok := obj.(*unstructured.Unstructured); ok {
		u.Object = nil
		return kjson.UnmarshalStrict(data, &u.Object)
	}
	if err := weight.CheckQuantities(data, obj); err != nil {
		return nil, err
	}
	return kjson.UnmarshalStrict(data, obj)
}

func unmarshalYAML(data []byte, obj runtime.Object, admit admitter) (strictErrs []error, err error) {
	// Clients send apply patches as JSON, which parses far sooner.
	if bytes.HasPrefix(data, []byte("{")) && plainJSON(data) && json.Valid(data) {
		if strictErrs, err := unmarshalJSON(data, obj, admit); err == nil || isStatus(err) {
			return strictErrs, err
		}
	}
	if err := admitYAML(data, admit); err != nil {
		return nil, err
	}
	converted, err := yaml.YAMLToJSONStrict(data)
	if err != nil {
		strictErrs = []error{err}
		if converted, err = yaml.YAMLToJSON(data); err != nil {
			return nil, err
		}
	}
	more, err := unmarshalJSON(converted, obj, admit)
	return append(strictErrs, more...), err
}

// plainJSON reports whether JSON means the same in YAML, which refuses control codes,
// escaped surrogates and a colon on a line after its key, and has more line breaks.
func plainJSON(data []byte) bool {
	foreign := func(r rune) bool {
		return 0x7f <= r && r <= 0x9f || r == '\u2028' || r == '\u2029' || r == '\ufeff' || 0xfffd <= r && r <= 0xffff
	}
	for line := range bytes.FieldsFuncSeq(data, func(r rune) bool { return r == '\n' || r == '\r' }) {
		if bytes.HasPrefix(bytes.TrimSpace(line), []byte(":")) {
			return false
		}
	}
	return !bytes.ContainsFunc(data, foreign) && !bytes.Contains(data, []byte(`\ud`)) && !bytes.Contains(data, []byte(`\uD`))
}

// admitYAML weighs YAML as it is, and then with its aliases expanded, which must fit the size of a request.
func admitYAML(data []byte, admit admitter) error {
	w := weight.YAML(data)
	if err := admit(w); err != nil || !w.Expands {
		return err
	}
	var root yamlv3.Node
	if err := yamlv3.Unmarshal(data, &root); err != nil {
		return err
	}
	budget, expanded := maxBodyBytes, weight.Weight{}
	var fits func(n *yamlv3.Node, depth int) bool
	fits = func(n *yamlv3.Node, depth int) bool {
		budget -= len(n.Value) + 1
		if budget < 0 || depth > 2*maxDepth {
			return false
		}
		if n.Kind == yamlv3.MappingNode {
			expanded.Values += int64(max(1, len(n.Content)/2))
		} else {
			expanded.Values += int64(len(n.Content))
		}
		for _, child := range n.Content {
			if !fits(child, depth+1) {
				return false
			}
		}
		return n.Alias == nil || fits(n.Alias, depth+1)
	}
	if !fits(&root, 0) {
		return apierrors.NewRequestEntityTooLargeError(fmt.Sprintf("the document's aliases expand to over %d bytes", maxBodyBytes))
	}
	return admit(expanded)
}

func unmarshalProtobuf(data []byte, obj runtime.Object, m message, admit admitter) error {
	data, ok := bytes.CutPrefix(data, []byte(protobufMagic))
	if !ok {
		return errors.New("provided data does not appear to be a protobuf message")
	}
	var envelope runtime.Unknown
	if err := envelope.Unmarshal(data); err != nil {
		return err
	}
	w, err := weight.Protobuf(envelope.Raw, obj)
	if err != nil {
		return err
	}
	if err := admit(w); err != nil {
		return err
	}
	err = m.Unmarshal(envelope.Raw)
	obj.GetObjectKind().SetGroupVersionKind(envelope.GroupVersionKind())
	return err
}

// checkKind refuses an object that says it is something else. Only a built-in one may not say.
func checkKind(want schema.GroupVersionKind, obj runtime.Object) error {
	got := obj.GetObjectKind().GroupVersionKind()
	_, strict := obj.(*unstructured.Unstructured)
	switch {
	case strict && got.Kind == "":
		return apierrors.NewBadRequest("Object 'Kind' is missing")
	case got.GroupVersion() != want.GroupVersion() && (strict || !got.GroupVersion().Empty()):
		return apierrors.NewBadRequest(fmt.Sprintf("the API version in the data (%s) does not match the expected API version (%s)",
			got.GroupVersion(), want.GroupVersion()))
	case got.Kind != want.Kind && got.Kind != "":
		return apierrors.NewBadRequest(fmt.Sprintf("%s in version %q cannot be handled as a %s", got.Kind, want.Version, want.Kind))
	}
	return nil
}

// pruneAndValidateFields removes a custom resource's unknown fields, which adds to
// the strict errors of its decoding, and then calls validateFields.
func (c *Call) pruneAndValidateFields(obj runtime.Object, strictErrs []error) error {
	if u, ok := obj.(*unstructured.Unstructured); ok && c.Kind.Prune != nil {
		unknown, err := c.Kind.Prune(u)
		if err != nil {
			return err
		}
		for _, path := range unknown {
			strictErrs = append(strictErrs, fmt.Errorf("unknown field %q", path))
		}
	}
	return c.validateFields(strictErrs)
}

// validateFields ignores strict errors, warns or fails, as fieldValidation asks.
func (c *Call) validateFields(strictErrs []error) error {
	switch directive := c.Query().Get("fieldValidation"); {
	case len(strictErrs) == 0, directive == metav1.FieldValidationIgnore:
	case directive == metav1.FieldValidationStrict:
		return runtime.NewStrictDecodingError(strictErrs)
	default:
		for _, err := range strictErrs {
			c.Warn(c.describe(err))
		}
	}
	return nil
}

// describe returns the text of a parser's error. Parsers quote their input, so
// for a Secret only the phrases that are known to name fields alone are kept.
func (c *Call) describe(err error) string {
	if c.Kind == nil || c.Kind.Resource != kinds.Secrets.Resource() {
		return err.Error()
	}
	harmless := regexp.MustCompile(strings.Join([]string{
		`strict decoding error`,
		`(unknown|duplicate) field "[\w.\-\[\]]+"`,
		`cannot unmarshal \w+`, `into Go struct field [\w.]+ of type [\w.\[\]]+`,
		`illegal base64 data at input byte \d+`,
		`line \d+`,
		`\.(data|stringData|metadata|type|immutable)[\w.\-]*: expected \w+`,
		`\.[\w.\-]+: field not declared in schema`,
	}, "|"))
	phrases := append(harmless.FindAllString(err.Error(), maxWarnings), "the rest is withheld, since it could show the Secret's values")
	return strings.Join(phrases, ": ")
}
