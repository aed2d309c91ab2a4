package scripts

import (
	"go/ast"
	"go/parser"
	"go/token"
	"go/types"
	"io/fs"
	"path/filepath"
	"strings"
	"testing"

	"github.com/krpingd/krpingd/internal/testenv"
)

// A reader looks for no effect in the head of an if or a switch, and no linter checks that.
func TestNoStatementHidesInAHead(t *testing.T) {
	files := token.NewFileSet()
	testenv.Must(t, filepath.WalkDir("..", func(path string, _ fs.DirEntry, err error) error {
		if err != nil || !strings.HasSuffix(path, ".go") {
			return err
		}
		file, err := parser.ParseFile(files, path, nil, parser.SkipObjectResolution)
		if err != nil {
			return err
		}
		for node := range ast.Preorder(file) {
			if hidesStatement(node) {
				t.Errorf("%v: give this statement a line of its own", files.Position(node.Pos()))
			}
		}
		return nil
	}))
}

// hidesStatement lets a head declare variables, or set the error that it goes on to test.
func hidesStatement(node ast.Node) bool {
	var head ast.Stmt
	var condition string
	switch n := node.(type) {
	case *ast.IfStmt:
		head, condition = n.Init, types.ExprString(n.Cond)
	case *ast.SwitchStmt:
		head = n.Init
	}
	assignment, assigns := head.(*ast.AssignStmt)
	if !assigns {
		return head != nil
	}
	last := types.ExprString(assignment.Lhs[len(assignment.Lhs)-1])
	testsError := last == "err" && len(assignment.Rhs) == 1 && (condition == "err != nil" || condition == "err == nil")
	return assignment.Tok != token.DEFINE && !testsError
}
