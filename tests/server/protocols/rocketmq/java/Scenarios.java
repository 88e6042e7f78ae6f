import java.io.*;
import java.lang.reflect.*;
import java.util.*;
import java.util.concurrent.*;

/** Runs each scenario against each address given, side by side. Prints "ADDRESS NAME ok", or the fault, on one line. */
public class Scenarios {
    public static void main(String[] addresses) throws Exception {
        PrintStream out = System.out;
        Thread.currentThread().setUncaughtExceptionHandler((thread, fault) -> {
            fault.printStackTrace();
            Runtime.getRuntime().halt(1);  // The clients' threads would keep the process alive.
        });
        ExecutorService threads = Executors.newFixedThreadPool(8 * addresses.length);
        List<Target> targets = new ArrayList<>();
        for (String address : addresses) targets.add(new Target(address));
        for (Target target : targets) if (target.address.equals(System.getProperty("enrol"))) Tenants.enrolClerk(target);
        for (Class<?> family : List.of(Administering.class, Sending.class, Tenants.class, Consuming.class))
            for (Method scenario : family.getDeclaredMethods())
                if (Modifier.isPublic(scenario.getModifiers()))
                    for (Target target : targets)
                        threads.execute(() -> out.println(target.address + " " + scenario.getName() + " " + run(scenario, target)));
        threads.shutdown();
        threads.awaitTermination(10, TimeUnit.MINUTES);
        Runtime.getRuntime().halt(0);
    }

    private static String run(Method scenario, Target target) {
        try {
            scenario.invoke(null, target);
            return "ok";
        } catch (ReflectiveOperationException fault) {
            StringWriter trace = new StringWriter();
            fault.getCause().printStackTrace(new PrintWriter(trace));
            return trace.toString().replace("\n", "\\n");
        }
    }
}
