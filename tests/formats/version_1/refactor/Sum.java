class Sum {
    int add(int a, int d) {
        int index = -1;
        char marker = 'x';
        int result = a + d;
        System.out.print("");
        return result;
    }
}
