import java.io.StringReader;
import java.util.*;
import java.util.function.*;

/** Code that a careless refactoring breaks. Its results must not change: «ünïcödé» 漢字 😀 */
public class Traps {
    static StringBuilder log = new StringBuilder();
    static int count = 3, index = 5, result = 7, total = 11, x = 100, step = 2;
    enum Colour { red, green }
    record Pair(int left, int right) {
        Pair(int left, int right) { this.left = left; this.right = right + 1; }
    }
    static class Base {
        int value = 40;
        Base(IntSupplier first) { value += first.getAsInt(); }
        int inherited(int n) { return -n; }
        String pick(String text) { return "base " + text; }
        int fetchOne() { return 1; }
    }
    static class Derived extends Base {
        final int own;
        Derived(int value) { super(() -> { int sum = value; return sum; }); own = value; }
        Derived() { this(2); }
        @Override int inherited(int n) { return n + super.inherited(n) + own; }
        private String pick(int number) { return "derived " + number; }
        private int getOne() { return 2; }
        String both() { return pick("a") + pick(1) + getOne(); }
    }

    private static int note(int value) { log.append(value).append(' '); return value; }
    private static int inherited(int n) { return n * 1000; }
    private static String over(int number) { return "int"; }
    private static String over(long number) { return "long"; }
    private static String over(int number, int count) { return "two"; }
    private static int sum(int... values) { int sum = 0; for (int v : values) sum += v; return sum; }
    private static int twice(int n) { return 2 * n; }
    private static int factorial(int n) { return n < 2 ? 1 : n * Traps.factorial(n - 1); }
    private static int advance(int i) { return i + step; }
    private static int reflected() { return 9; }
    private static int size() { return 4; }
    private static void nothing() {}
    private int fetchClass(Traps this) { return 6; }
    private int own() { return this.fetchClass() + new Traps().other(); }
    private int other() { return 8; }

    static String shadowing(int count) {
        int before = x;
        int x = before + 1, y = x + Traps.x + count + Traps.count;
        { int index = y + 1; y += index; }
        y += index;
        for (int total : new int[] {total, result}) y += total;
        try (StringReader result = new StringReader("é"); var again = result) {
            y += result.read() + again.read();
        } catch (Exception step) { y -= step.hashCode(); } finally { y += result + step; }
        int value = 1, captured = 2;
        Base base = new Base(() -> value) {
            @Override int inherited(int n) { return value + captured + n; }
            @Override int fetchOne() { return inherited(1); }
        };
        int red = 5, size = size() + List.of(1).size();
        size: switch (Colour.red) { case red: y += red + size; break size; default: y = 0; }
        final int two = 2;
        switch (count) { case 1: int late = 3; y += late; case two: late = 4; y += late; }
        int Colour = 1, length = new int[2].length;
        Colour shade = null;
        return y + " " + base.fetchOne() + inherited(1) + (Colour) + shade + ((length) - 1) + total;
    }

    static String lambdas(String text) {
        Function<Integer, String> function = index -> { if (index > 1) return text + index; return ""; };
        Supplier<Integer> length = text::length;
        Supplier<List<String>> make = java.util.ArrayList::new;
        IntUnaryOperator doubled = Traps::twice;
        BinaryOperator<Integer> add = (i, j) -> { for (int k = 0; k < 2; k++) continue; return i + j; };
        Runnable quiet = () -> { return; };
        quiet.run();
        return function.apply(2) + length.get() + make.get() + doubled.applyAsInt(add.apply(1, 2));
    }

    static int labelled() {
        int sum = 0;
        outer:
        for (int i = 0, j = 9; i < j; i++, j--) {
            inner: for (int k = 0; ; k += 1) {
                if (k > i) continue outer;
                if (k == 1) continue;
                if (i == 3 && k == 2) break outer;
                do { if (sum % 2 == 0) continue; if (k == 2) continue inner; } while (false);
                switch (k) { case 0: sum += 10; continue; default: sum += note(k); }
            }
        }
        return sum;
    }

    static int updates() {
        int i, sum = 0;
        for (i = 0, sum = 1; i < 6; note(i++)) try { if (i % 2 == 0) continue; } finally { note(-i); }
        for (int j = 0; j < 9; j += step) { int step = 5; sum += step + j; }
        for (int j = 0; j < 9; j = advance(j)) sum += j;
        for (int j = 0; j < 2; j++) {
            sum++; // and a comment
        }
        for (i = 0; i < 3; i++);
        for (; i < 5; i++) {}
        again: for (i = 0; i++ < 3;) { if (i != 2) continue again; sum++; }
        for (/* nothing */; i < 7; // more
            i++) sum += i;
        if (sum > 0) for (i = 0; i < 2; i++) if (i == 1) sum += 3; else sum -= 1; else sum = 0;
        while (i-- > 0) { if (i == 1) continue; sum *= 2; }
        return sum;
    }

    static int unreachable(int n) {
        for (int i = 0; i < n; i++) { if (n > 5) return 1; else break; }
        for (int i = 0; i < n; i++) { try { continue; } finally { if (n < 0) return 2; } }
        for (int i = 0; i < n; i++) return 3;
        for (;;) { return 4; }
    }

    static int patterns(Object object) {
        if (object instanceof String text && text.length() > 1) return text.length();
        if (!(object instanceof Integer number) || number < 0) return -1;
        Object next = number;
        for (int i = 0; !(next instanceof Long found); i++) next = (long) i;
        for (int i = 0; i < 4; i += step) if (!(next instanceof Long step)) return 0;
        return number + found.intValue();
    }

    static int outliving(Object next) {
        while (!(next instanceof Long found)) next = 1L;
        int result = found.intValue();
        return result;
    }

    static String comparisons(double a, Double boxed) {
        String seen = "";
        if (a < 1.0) seen += "a"; else seen += "b";
        if (a >= 0) seen += "c";
        if (a == a) seen += "d";
        if (a != 2) seen += "e";
        if (boxed != null && boxed <= a || note(1) > note(2)) seen += "f";
        if (note(3) == note(4) == false) seen += "g";
        if (note(5) < note(6)) seen += "h";
        int assigned;
        if (a > 0 && (assigned = note(7)) > 0) seen += assigned;
        return seen;
    }

    @SuppressWarnings("unchecked") static <T> T any() { return (T) Boolean.TRUE; }
    static int inferred(int n) { if (any()) n++; if (n > 1 ? any() : any()) n++; return n; }

    static byte narrow(boolean flag) { if (flag) return 1; else return 2 + 3; }
    static Object widen(int n) { switch (n) { case 1: return n; default: return (n > 2 ? 1L : 2f); } }
    static int oldStyle()[] { return new int[] {1}; }
    static <T extends Comparable<T>> List<T> sorted(T a, T b) { return new ArrayList<>(new TreeSet<>(List.of(a, b))); }
    static Base hidden() { class Base { int n = 1; } return new Derived(new Base().n); }
    static int cleanup() { int n = 1; try { return note(n); } finally { n = note(2); } }
    static int chosen(int n) { return switch (n) { case 1 -> 5; default -> { int y = n; yield y * 2; } }; }

    static String größe(String straße, char 字) {
        String été = "😀 straße été" + straße; // été
        for (int π = 0; π < 2; π++) été += 字 + """
            return été; \u00e9
            """;
        return été;
    }

    public static String run() throws Exception {
        nothing();
        return Arrays.asList(
            shadowing(1), shadowing(2), lambdas("ab"), labelled(), updates(),
            unreachable(0), unreachable(2), unreachable(7), patterns("abc"), patterns(4), patterns(.5),
            comparisons(Double.NaN, Double.NaN), comparisons(2, null), comparisons(-0.0, -1.0),
            inferred(1), outliving(""), narrow(true), narrow(false), widen(1), widen(3), oldStyle()[0], sorted("b", "a"),
            hidden().inherited(1), cleanup(), chosen(1), chosen(4), größe("ß", '字'),
            over(1), over(1L), over(1, 2), sum(), sum(1, 2), sum(new int[] {3}), factorial(5),
            new Derived().both(), new Derived().fetchOne(), new Pair(1, 2), new Traps().own(),
            Traps.class.getDeclaredMethod("reflected").invoke(null), log
        ).toString();
    }
}
